// One rank's end of a set of ranks. capi/allfold.h has the contract of each method.
#ifndef ALLFOLD_CORE_COMM_COMMUNICATOR_H_
#define ALLFOLD_CORE_COMM_COMMUNICATOR_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string_view>

#include "core/backends/startup.h"
#include "core/base/health.h"
#include "core/bootstrap/channel.h"
#include "core/bootstrap/join.h"
#include "core/call/call.h"
#include "core/comm/lineage.h"
#include "core/comm/residence.h"
#include "core/config/options.h"
#include "core/config/settings.h"
#include "core/routing/routing.h"
#include "core/routing/topology.h"

namespace allfold {

// Thread-safe. The const methods and Abort never wait for another call.
class Communicator {
 public:
  using Pointer = std::shared_ptr<Communicator>;

  struct Traffic {
    uint64_t calls;
    uint64_t bytes;
  };

  // Making and releasing: communicator_setup.cc.
  static Pointer JoinById(const bootstrap::UniqueId& id, int rank, int world_size,
                          const Options& options);
  static Pointer JoinByAddress(const std::string& host, uint16_t port, int rank, int world_size,
                               const Options& options);
  static Pointer JoinByLauncher(const Options& options);
  Pointer NewGroup(const int32_t* ranks, size_t count,
                   const Options& options);  // Null if not in it.
  Pointer NewFromSurvivors(const Options& options);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  int rank() const { return rank_; }
  int world_size() const { return started_.situation.world_size; }
  int device() const { return settings_.device; }
  bool shut_down() const { return shut_down_; }
  const Lineage& lineage() const { return lineage_; }

  // Calls and their outcome: communicator.cc.
  void Run(Call call);
  void Check() const;
  bool Wait(uintptr_t stream, int64_t timeout_ms) const;
  void Abort(std::string_view reason);
  Route GetRoute(const Shape& shape) const;
  Traffic GetTraffic(BackendKind backend, Algorithm algorithm) const;
  uint64_t DirectCalls() const;

  // Changes of state: communicator_state.cc.
  void SetShutDown(bool shut_down);
  void SetGroupsShutDown(bool shut_down);
  void BeginCaptureScope();
  void EndCaptureScope();
  void CancelCaptureScope();
  void ClearCaptures();
  void RegisterBuffer(const void* data, size_t size);
  void UnregisterBuffer(const void* data);

 private:
  using Connect = std::function<std::unique_ptr<bootstrap::Channel>(
      const Settings&, const bootstrap::ChannelOptions&)>;

  struct Counter {
    std::atomic<uint64_t> calls = 0;
    std::atomic<uint64_t> bytes = 0;
  };

  // Examines this rank's settings and device. It notes a problem for Start to share with the peers.
  Communicator(Options::Resolved resolved, bool by_launcher);
  static Pointer Join(const Options& options, bool by_launcher, const Connect& connect);
  Pointer NewChild(const Options& options) const;
  bootstrap::ChannelOptions MakeChannelOptions() const;
  // Once there is a channel. A group is told how many of its parent's ranks share a GPU.
  void Start(std::optional<int> parent_ranks_per_gpu);

  void Poll() const;
  void CheckRunning() const;
  bool IsIdle(uintptr_t stream) const;
  void RunOnGpu(Call& call, const Route& route, const Extents& extents);
  void CheckNoScope(const char* doing) const;
  // Applies a collective step to each back end. Its failure is the communicator's, since the
  // peers are in the middle of it.
  void ForEachBackend(const std::function<void(Backend&)>& step);
  void ForEachRegistrar(const std::function<void(Registrar&)>& step);

  // Constant once the communicator is handed out, or thread-safe.
  Settings settings_;
  std::optional<Error> problem_;
  Placement placement_;
  Topology topology_;
  int rank_ = kNoRank;
  mutable Health health_;
  std::optional<Health::Subscription> failure_log_;
  std::unique_ptr<bootstrap::Channel> channel_;
  StartedBackends started_;
  ResidenceCheck residence_;

  // Written under the mutex, and read without.
  std::mutex mutex_;
  Lineage lineage_;
  std::atomic<bool> shut_down_ = false;
  std::array<std::array<Counter, kAlgorithmCount>, kBackendKindCount> counters_;

  // Guarded by the mutex.
  Backend* eager_backend_ = nullptr;  // Of the latest eager call on a GPU, if it may be unfinished.
  std::optional<uint64_t> eager_stream_id_;
  bool in_scope_ = false;
  std::multiset<const void*> registered_;
};

}  // namespace allfold

#endif  // ALLFOLD_CORE_COMM_COMMUNICATOR_H_
