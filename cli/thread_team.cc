#include "cli/thread_team.h"

#include <chrono>
#include <thread>

#include "cli/api.h"

namespace allfold::cli {

void ThreadTeam::Run(const std::function<void(int)>& body) {
  const auto guarded = [&](int rank) {
    try {
      body(rank);
    } catch (const LibraryError& error) {
      Fail(error.code() == ALLFOLD_ERROR_CODE_ABORTED ||
           error.code() == ALLFOLD_ERROR_CODE_PEER_LOST);
    } catch (...) {
      Fail(/*is_echo=*/false);
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(values_.size());
  try {
    for (int rank = 0; rank < std::ssize(values_); ++rank) threads.emplace_back(guarded, rank);
  } catch (...) {
    Fail(/*is_echo=*/false);
  }
  for (std::thread& thread : threads) thread.join();
  if (failed_) std::rethrow_exception(cause_ ? cause_ : echo_);
}

void ThreadTeam::Barrier() {
  const unsigned round = round_;
  if (++arrived_ == values_.size()) {
    arrived_ = 0;
    ++round_;
    return;
  }
  // Spin at first: this also runs between the launches of a timing.
  const auto sleep_from = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
  while (round_ == round) {
    if (failed_) throw LibraryError(ALLFOLD_ERROR_CODE_ABORTED, "another rank failed");
    if (std::chrono::steady_clock::now() < sleep_from) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

std::vector<double> ThreadTeam::Gather(int rank, double value) {
  values_[rank] = value;
  Barrier();
  std::vector<double> all = values_;
  Barrier();
  return all;
}

void ThreadTeam::Fail(bool is_echo) {
  const std::scoped_lock lock(mutex_);
  std::exception_ptr& first = is_echo ? echo_ : cause_;
  if (!first) first = std::current_exception();
  failed_ = true;
}

}  // namespace allfold::cli
