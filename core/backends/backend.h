// What a communicator asks of a back end. Backend itself is for calls that every rank makes; what
// only some back ends can do is an interface of its own, which they hand out, as Registrar is.
#ifndef ALLFOLD_CORE_BACKENDS_BACKEND_H_
#define ALLFOLD_CORE_BACKENDS_BACKEND_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "core/base/health.h"
#include "core/bootstrap/channel.h"
#include "core/call/signature.h"
#include "core/config/settings.h"
#include "core/routing/topology.h"

namespace allfold {

class Neighbours;

// All of these outlive the back end.
struct BackendContext {
  const Settings& settings;
  const Topology& topology;
  bootstrap::Channel& channel;
  Health& health;
  std::shared_ptr<Neighbours> neighbours{};  // Where routing may choose two levels.
  bool host_memory = false;  // Whether GPUs meet there. None then touches a peer's own memory.
};

// Lets calls reach the user's buffers in place. The communicator tracks whether a scope is open.
class Registrar {
 public:
  virtual ~Registrar() = default;

  virtual void BeginScope() = 0;
  virtual void EndScope() = 0;     // Collective.
  virtual void CancelScope() = 0;  // Pairs with a peer's EndScope or CancelScope, without waiting.
  virtual void ClearScopes() = 0;  // Collective.
  virtual void Register(const void* data, size_t size) = 0;  // Collective.
  virtual void Unregister(const void* data) = 0;             // Collective; `data` is registered.
};

// Makes the memory of symmetric buffers, which calls reach in place until it is released. It may be
// released at any time, on any thread, and after the back end, and a restart keeps it shared.
class Allocator {
 public:
  virtual ~Allocator() = default;

  // Lets go of what any rank has released. Collective.
  virtual void Reclaim() = 0;
  // `size` is not 0.
  virtual std::shared_ptr<void> Allocate(size_t size) = 0;
  // Shows the peers what Allocate made. Memory that one cannot map stays staged. Collective.
  virtual void ShareAllocated() = 0;
};

// A batch of messages on the CPU. It may outlive its back end.
class Transfer {
 public:
  virtual ~Transfer() = default;

  // Whether it is done, after at most `limit`. The communicator's timeout runs from the first call.
  // Throws the failure that ended it, or kInvalidState if the back end did; no buffer is touched
  // after that. An interrupt fails the communicator. Thread-safe.
  virtual bool Await(std::optional<std::chrono::nanoseconds> limit) = 0;
};

// The parts of collectives are kept apart from the user's messages, which may span collectives.
enum class Traffic : uint8_t { kUser, kCollective };

// Carries messages between CPU ranks. On a GPU a batch is a Call.
class Messenger {
 public:
  virtual ~Messenger() = default;

  // Queues the messages, and waits for no peer. Unless they go on `in_background`, the caller
  // awaits them next. Receives of floats that a failure leaves unfinished are filled with NaN,
  // also if it came before this call. It may run beside the back end's Run.
  virtual std::shared_ptr<Transfer> Start(std::span<const Message> messages, Traffic traffic,
                                          bool in_background) = 0;

  // Whether any transfer is unfinished.
  virtual bool Busy() = 0;
};

// The communicator serialises all calls but those marked thread-safe, and makes its CUDA device
// current for each, the destructor included. A back end is made stopped. Its destructor waits
// for a peer for a second at most, and lets work that is already on a stream finish.
class Backend {
 public:
  virtual ~Backend() = default;

  // Acquires the workspace. Collective. Throws kUnsupported, on every rank alike and leaving the
  // channel healthy, if this back end cannot serve these ranks. NCCL's does so with any error.
  virtual void Start() = 0;

  // Waits for this rank's work, then releases what Start and the registrar acquired. Collective.
  virtual void Stop() = 0;

  // Runs or enqueues a call. A failure that concerns the peers goes to Health before it is thrown.
  virtual void Run(const Call& call, Algorithm algorithm) = 0;

  // Makes later work on `stream` wait for this back end's latest eager call, whose own stream may
  // no longer exist. Called before an eager call whose stream differs from the previous one's.
  virtual void OrderBefore(uintptr_t /*stream*/) {}

  // A stream of the back end's own, for OrderBefore. Nothing waits for it but the final release.
  virtual uintptr_t SideStream() { return 0; }

  // Moves a failure of asynchronous work into Health. Thread-safe and cheap, and also called while
  // stopped.
  virtual void Poll() {}

  // The same on the control plane's thread, where no device is current. Returns when it wants to be
  // called again, or nothing if it never does.
  virtual std::optional<std::chrono::milliseconds> Tick() { return std::nullopt; }

  // Whether a graph was replayed while stopped, since the last time of asking. Thread-safe.
  virtual bool TakeStoppedReplay() { return false; }

  // How long this rank has waited for `peer` since the join. Thread-safe, and also called while
  // stopped.
  virtual std::chrono::nanoseconds WaitTime(int /*peer*/) { return {}; }

  // How many calls had no staging copy. Thread-safe, and also called while stopped.
  virtual uint64_t DirectCalls() { return 0; }

  virtual Registrar* registrar() { return nullptr; }
  virtual Allocator* allocator() { return nullptr; }  // Of at most one back end of a set.
  virtual Messenger* messenger() { return nullptr; }  // Of each running back end on the CPU.
};

}  // namespace allfold

#endif  // ALLFOLD_CORE_BACKENDS_BACKEND_H_
