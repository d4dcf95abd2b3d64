#include "cli/rank.h"

#include <chrono>
#include <thread>
#include <utility>

namespace allfold::cli {

void Wait(const allfold_comm* comm, uintptr_t stream) {
  while (!client::Get<bool>(allfold_comm_wait, comm, stream, /*timeout_ms=*/0)) {
    std::this_thread::yield();
  }
}

std::string RouteName(const allfold_route& route) {
  return std::string(allfold_backend_get_name(route.backend)) + "/" +
         allfold_algorithm_get_name(route.algorithm);
}

void ThreadTeam::Run(const std::function<void(int)>& body) {
  const auto guarded = [&](int rank) {
    try {
      body(rank);
    } catch (const LibraryError& error) {
      Fail(error.code == ALLFOLD_ERROR_CODE_ABORTED || error.code == ALLFOLD_ERROR_CODE_PEER_LOST);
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

Rank::Rank(Comm comm, ThreadTeam* team) : comm_(std::move(comm)), team_(team) {
  Fence();
  if (on_gpu()) stream_ = Make<Stream>(allfold_stream_new, device());
  if (!is_thread()) {
    gathered_ = Make<Buffer>(allfold_buffer_new, device(), sizeof(double) * world_size());
  }
  Fence();
}

std::string Rank::Describe() const {
  return std::to_string(world_size()) + (is_thread() ? " thread" : " process") +
         (world_size() == 1 ? " rank" : " ranks") + (on_gpu() ? " on cuda" : " on cpu");
}

void Rank::Barrier() {
  if (is_thread()) {
    team_->Barrier();
    return;
  }
  Check(allfold_comm_barrier(comm(), stream_handle()));
  Wait(comm(), stream_handle());
}

void Rank::Fence() {
  if (is_thread() && on_gpu()) team_->Barrier();
}

std::vector<double> Rank::Gather(double value) {
  if (is_thread()) return team_->Gather(index(), value);
  std::vector<double> all(world_size());
  auto* const data = static_cast<double*>(allfold_buffer_get_data(gathered_.get()));
  Check(allfold_buffer_write(gathered_.get(), sizeof(value) * index(), &value, sizeof(value),
                             stream_handle()));
  Check(allfold_comm_all_gather(comm(), data + index(), 1, ALLFOLD_DTYPE_FLOAT64, stream_handle(),
                                data));
  Wait(comm(), stream_handle());
  Check(allfold_buffer_read(gathered_.get(), 0, sizeof(value) * all.size(), stream_handle(),
                            all.data()));
  return all;
}

}  // namespace allfold::cli
