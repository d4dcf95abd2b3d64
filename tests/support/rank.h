// What a scenario sees: its rank, and that rank's communicators, streams and memory.
#ifndef ALLFOLD_TESTS_SUPPORT_RANK_H_
#define ALLFOLD_TESTS_SUPPORT_RANK_H_

#include <allfold.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tests/support/board.h"
#include "tests/support/check.h"
#include "tests/support/device.h"
#include "tests/support/scenario.h"

namespace allfold::multirank {

// One rank's end of a communicator, or none.
class Comm {
 public:
  Comm() = default;
  // All members must pass the same `seed`.
  Comm(Rank& owner, allfold_comm* comm, uint64_t seed) : owner_(&owner), comm_(comm), seed_(seed) {}

  explicit operator bool() const { return comm_ != nullptr; }
  allfold_comm* get() const { return comm_.get(); }
  Rank& owner() const { return *owner_; }
  int rank() const { return allfold_comm_get_rank(get()); }
  int size() const { return allfold_comm_get_world_size(get()); }
  void Free() { comm_.reset(); }

  // Members that draw equally often get the same numbers.
  uint64_t Draw();

  // Waits for one of the owner's streams, however long that takes.
  Outcome Wait(int stream = 0) const;
  // Waits until this rank has heard of a failure.
  Outcome AwaitFailure() const;
  allfold_route RouteOf(allfold_collective collective, uint64_t count, allfold_dtype dtype) const {
    return client::RouteOf(get(), count, dtype, collective);
  }
  uint64_t DirectCalls() const {
    return client::Get<uint64_t>(allfold_comm_get_direct_calls, get());
  }
  std::vector<int> ParentRanks() const;

 private:
  Rank* owner_ = nullptr;
  client::Comm comm_;
  uint64_t seed_ = 0;
};

// "Together" marks a call that every rank of the scenario makes, in the same order.
class Rank {
 public:
  Rank(Board& board, const Layout& layout, int index);

  void Run(void (*body)(Rank&));

  int index() const { return index_; }
  int size() const { return layout_.ranks; }
  bool is_last() const { return index_ == size() - 1; }
  int round() const { return board_.round; }
  const Layout& layout() const { return layout_; }
  bool on_gpu() const { return layout_.on_gpu(); }
  bool on_nccl() const { return layout_.route == Route::kNccl; }
  bool on_ucx() const { return layout_.route == Route::kUcx; }
  // Whether the suite runs with ALLFOLD_WORKSPACE_MEMORY=host, where no call goes direct.
  bool in_host_memory() const;
  int device() const { return device_; }
  const Stream& stream(int which = 0) const { return streams_.at(which); }
  Memory& arena() { return arena_; }

  // Whether calls take milliseconds: under a sanitizer, or when processes take turns on a GPU.
  bool is_slow() const;

  // Together.
  void Barrier() { board_.Barrier(index_, size()); }

  // Every rank's value. Together.
  template <typename T>
  std::vector<T> Exchange(const T& value) {
    static_assert(sizeof(T) <= sizeof(Seat::offer));
    std::memcpy(board_.seats[index_].offer.data(), &value, sizeof(T));
    Barrier();
    std::vector<T> values(size());
    for (int i = 0; i < size(); ++i)
      std::memcpy(&values[i], board_.seats[i].offer.data(), sizeof(T));
    Barrier();
    return values;
  }

  // Memory that all ranks see, which is zero at the start of each round.
  template <typename T>
  T& Shared() {
    static_assert(sizeof(T) <= sizeof(Board::shared) && alignof(T) <= 8);
    return *reinterpret_cast<T*>(board_.shared.data());
  }

  // Runs `action` while no rank has a kernel running. Allocating, freeing and instantiating may
  // wait for the whole GPU, and so for a peer's kernel that waits for this rank. Together.
  void Quietly(const std::function<void()>& action);

  // Made and destroyed quietly. Together.
  std::shared_ptr<Memory> Allocate(size_t bytes, MemoryKind kind = MemoryKind::kPlain);
  std::shared_ptr<Graph> Capture(const std::function<void()>& work,
                                 CaptureMode mode = CaptureMode::kRelaxed);

  // The layout's device and options, then `options`.
  Config Configure(const Options& options = {}) const;

  // Together.
  allfold_unique_id NewId();
  Outcome TryJoin(const Config& config, Comm& comm);
  Comm Join(const Options& options = {}, Where where = Where::current());
  // Ranks that are not in `parent` call it too.
  Comm Group(const Comm& parent, const std::vector<int32_t>& members, const Options& options = {},
             Where where = Where::current());
  Comm Adopt(allfold_comm* comm);

  // Runs `body`, which must not join, once for each algorithm of the layout's route. The
  // workspace is the smallest, so that a megabyte is already a large message. Together.
  void ForEachAlgorithm(const std::function<void(Comm&)>& body);
  // The same for collectives that have only one native algorithm.
  void ForEachMode(const std::function<void(Comm&)>& body);

  // Tells the others not to wait for the ranks of this process, which is about to end or stop.
  void Go();
  // Has a rank's process continued at that time, or as soon afterwards as it has stopped.
  void Wake(int rank, double time) {
    board_.seats[rank].wake_time = time;
    board_.report.Ring();
  }
  double SecondsSinceFault() const { return Now() - board_.fault_time; }
  bool HasExited(int rank) const { return board_.seats[rank].exited; }

 private:
  template <typename T>
  std::shared_ptr<T> MakeQuietly(const std::function<T*()>& make);

  Board& board_;
  Layout layout_;
  int index_;
  int device_;
  std::array<Stream, 2> streams_;
  Memory arena_;
  uint64_t comm_count_ = 0;
  // ForEachMode's, kept until a scenario joins by itself, since NCCL is slow to start.
  std::vector<Comm> kept_;
};

// Seeded random numbers, the same on every platform.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed << 32) {}

  uint64_t Below(uint64_t limit);
  bool OneIn(uint64_t chances) { return Below(chances) == 0; }
  template <typename T>
  T OneOf(const std::vector<T>& values) {
    return values[Below(values.size())];
  }

 private:
  uint64_t state_;
};

}  // namespace allfold::multirank

#endif  // ALLFOLD_TESTS_SUPPORT_RANK_H_
