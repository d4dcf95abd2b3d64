#include "core/bootstrap/test_ranks.h"

#include <exception>
#include <mutex>
#include <numeric>
#include <thread>
#include <vector>

namespace allfold::bootstrap {

void RunThreads(int count, const std::function<void(int)>& body) {
  std::mutex mutex;
  std::exception_ptr first;
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) {
    threads.emplace_back([&, index] {
      try {
        body(index);
      } catch (...) {
        const std::scoped_lock lock(mutex);
        if (!first) first = std::current_exception();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  if (first) std::rethrow_exception(first);
}

std::unique_ptr<Channel> JoinTestRank(const UniqueId& id, int rank, int size,
                                      const ChannelOptions& options) {
  if (options.timeout >= kPatience) return JoinById(id, rank, size, options);
  std::vector<int> everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  Health health;
  return JoinById(id, rank, size, {&health, kPatience, {}})->Split(everyone, options);
}

void RunTestRanks(int size, const std::function<void(TestRank&)>& body,
                  const TestRankOptions& options) {
  const UniqueId id = GenerateUniqueId(options.address);
  RunThreads(size, [&](int rank) {
    TestRank self;
    self.rank = rank;
    self.size = size;
    self.channel = JoinTestRank(id, rank, size, {&self.health, options.timeout, {}});
    try {
      body(self);
    } catch (const Error& error) {
      self.health.Fail(error);
      throw;
    } catch (const std::exception& error) {
      self.health.Fail({ErrorCode::kInternal, error.what(), rank});
      throw;
    }
  });
}

}  // namespace allfold::bootstrap
