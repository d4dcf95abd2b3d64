// One rank's end of a set of ranks. It makes communicators, takes calls one at a time, and counts
// them; its parts own the rest. capi/allfold.h has the contract of each method.
#ifndef ALLFOLD_CORE_COMM_COMMUNICATOR_H_
#define ALLFOLD_CORE_COMM_COMMUNICATOR_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>

#include "core/comm/held_requests.h"
#include "core/comm/lifecycle.h"
#include "core/comm/lineage.h"
#include "core/comm/registrations.h"
#include "core/comm/residence.h"
#include "core/comm/stream_order.h"

namespace allfold {

// Thread-safe. The const methods and Abort never wait for another call.
class Communicator {
 public:
  using Pointer = std::shared_ptr<Communicator>;
  // One of the ways in core/bootstrap/join.h.
  using Connect = std::function<std::unique_ptr<bootstrap::Channel>(
      const Settings&, const bootstrap::ChannelOptions&)>;

  struct Counter {
    std::atomic<uint64_t> calls = 0;
    std::atomic<uint64_t> bytes = 0;
  };

  // Messages that were posted. One of the two is set.
  struct Posted {
    std::shared_ptr<Transfer> on_cpu;
    std::shared_ptr<GpuRequest> on_gpu;
  };

  static Pointer Join(const Options& options, bool by_launcher, const Connect& connect);
  // Null on a rank that is not in the group.
  Pointer NewGroup(const int32_t* ranks, size_t count, const Options& options);
  Pointer NewFromSurvivors(const Options& options);

  int rank() const { return lifecycle_.rank(); }
  int world_size() const { return lifecycle_.backends().situation.world_size; }
  int device() const { return lifecycle_.settings().device; }
  bool shut_down() const { return lifecycle_.shut_down(); }
  const Lineage& lineage() const { return lineage_; }

  void Run(Call call);
  // Of a collective that goes by messages; see PartsOf.
  void Run(Call call, const uint64_t* input_counts, const uint64_t* output_counts);
  void SendReceive(std::span<const Message> messages, uintptr_t stream);

  // For Request. Start begins the held requests, unless `request` has begun, on `stream` or else on
  // one of the back end's own. Abandon is for one that nobody will wait for.
  Posted Post(Messages messages, uintptr_t stream);
  void Start(const GpuRequest& request, std::optional<uintptr_t> stream);
  void Abandon(const GpuRequest& request);
  bool WaitUntil(const std::function<bool()>& is_done, int64_t timeout_ms) const;

  void Check() const { lifecycle_.Check(); }
  bool Wait(uintptr_t stream, int64_t timeout_ms) const;
  void Abort(std::string_view reason) { lifecycle_.Abort(reason); }

  Route GetRoute(const Shape& shape) const;
  const Counter& GetCounter(BackendKind backend, Algorithm algorithm) const {
    return counters_[static_cast<size_t>(backend)][static_cast<size_t>(algorithm)];
  }
  uint64_t DirectCalls() const;
  std::chrono::nanoseconds WaitTime(int peer) const;

  void SetShutDown(bool shut_down);
  void SetGroupsShutDown(bool shut_down);

  // Calls a method of Registrations, in its turn.
  template <typename Result, typename... Arguments>
  Result Change(Result (Registrations::*method)(Arguments...), Arguments... arguments) {
    const Turn turn = AwaitTurn();
    return (registrations_.*method)(arguments...);
  }

 private:
  using Turn = std::unique_lock<std::timed_mutex>;

  Communicator(Options::Resolved resolved, bool by_launcher)
      : lifecycle_(std::move(resolved), by_launcher), residence_(device()) {}
  static Pointer Make(Options::Resolved resolved, bool by_launcher);
  // Queues behind another thread's call, which a failure or an interrupt ends as it ends any wait.
  Turn AwaitTurn(std::timed_mutex& mutex, bool after_failure = false);
  Turn AwaitTurn() { return AwaitTurn(mutex_); }
  // On the CPU a collective keeps its turn while it blocks, perhaps for a peer that awaits a
  // message.
  Turn AwaitMessageTurn() { return AwaitTurn(device() == kCpuDevice ? message_mutex_ : mutex_); }
  // While a call on this communicator waits in a group, where this rank is `member`, an abort by
  // this rank must release it there.
  Health::Subscription PassAbortTo(const Communicator& group, int member) const;
  Pointer NewChild(const Options& options) const;
  // The rest need the turn. This one returns the route, unless the communicator takes no calls.
  Route Admit(const Shape& shape) const;
  // Also checks the messages' buffers.
  Route Admit(std::span<const Message> messages, uintptr_t stream) const;
  void RunOnGpu(Call& call, const Route& route, std::span<const Extent> extents);
  void StartHeld(std::span<const Message> more, uintptr_t stream, const Route& route);
  void Count(const Route& route, uint64_t bytes);
  Messenger& MessengerOf(const Route& route) const;
  void CheckNoRequests() const;

  Lifecycle lifecycle_;
  const ResidenceCheck residence_;
  std::timed_mutex mutex_;
  std::timed_mutex message_mutex_;  // Taken second.

  // Written in a turn, and read without.
  Lineage lineage_;
  std::array<std::array<Counter, kAlgorithmCount>, kBackendKindCount> counters_;

  // Guarded by the mutex.
  StreamOrder stream_order_{lifecycle_};
  Registrations registrations_{lifecycle_};
  HeldRequests held_;
};

}  // namespace allfold

#endif  // ALLFOLD_CORE_COMM_COMMUNICATOR_H_
