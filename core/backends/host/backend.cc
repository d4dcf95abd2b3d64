#include "core/backends/host/backend.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <string>
#include <vector>

#include "core/backends/host/buffers.h"
#include "core/backends/host/collectives.h"
#include "core/backends/host/exchange.h"
#include "core/backends/host/outputs.h"
#include "core/backends/host/pipes.h"
#include "core/backends/host/segment.h"
#include "core/backends/messages/engine.h"
#include "core/base/log.h"
#include "core/routing/switch_points.h"
#include "kernels/host/kernels.h"

namespace allfold::host {
namespace {

static_assert(kMaxWorldSize == kMaxHostWorldSize);

// With a core each, a round's data should stay in the level 2 cache. Ranks that share cores pay
// for a context switch each round, so they take fewer and larger ones.
constexpr size_t kSlotBytes = size_t{256} << 10;
constexpr size_t kCrowdedSlotBytes = size_t{512} << 10;

// A container's /dev/shm of 64 MiB has room for a communicator and a few groups.
constexpr size_t kMaxNamedFileBytes = size_t{8} << 20;

// For the pipes that a rank writes to. Only those that are used take memory.
constexpr size_t kMaxPipeBytes = size_t{8} << 20;

struct Introduction {
  cpu_set_t cpus;
  uint32_t first_epoch;
};

Introduction Introduce(const Settings& settings) {
  Introduction own = {.cpus = {}, .first_epoch = settings.testing.first_epoch};
  if (sched_getaffinity(0, sizeof(own.cpus), &own.cpus) != 0) {
    // The machine has more CPUs than the set can hold.
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) CPU_SET(cpu, &own.cpus);
  }
  return own;
}

// A launcher may bind each rank to one core, so only the union tells.
int UsableCpus(const std::vector<Introduction>& ranks) {
  cpu_set_t all{};
  for (const Introduction& rank : ranks) CPU_OR(&all, &all, &rank.cpus);
  return CPU_COUNT(&all);
}

class HostBackend final : public Backend {
 public:
  explicit HostBackend(const BackendContext& context)
      : context_(context),
        waits_(context.channel.size()),
        engine_(context, waits_),
        buffers_(context) {}

  // After a failure the peers are to hear its cause, and not that this rank left.
  ~HostBackend() override {
    engine_.Close();
    if (pipes_ && !context_.health.failed()) pipes_->Leave();
  }

  void Start() override {
    CheckPlacement();
    bootstrap::Channel& channel = context_.channel;
    const Settings& settings = context_.settings;
    const int size = channel.size();
    const auto ranks = channel.AllGatherValue("host back end", Introduce(settings));
    const bool spin = size <= UsableCpus(ranks);

    // The header's extra line also keeps the slots from competing for the same cache sets.
    size_t slot_bytes = std::min<size_t>((spin ? kSlotBytes : kCrowdedSlotBytes) + kLineBytes,
                                         (settings.workspace_size - Layout::kCommonBytes) / 2);
    size_t pipe_bytes = std::min<size_t>(kMaxPipeBytes, settings.workspace_size / 4);
    bootstrap::Descriptor file = OpenAnonymousFile(channel);
    const bool anonymous = file.valid();
    if (!anonymous) {
      file = OpenNamedFile(channel);
      slot_bytes = std::min(slot_bytes, kMaxNamedFileBytes / 2 / size);
      pipe_bytes = std::min(pipe_bytes, kMaxNamedFileBytes / size);
    }
    const Layout layout = {.world_size = size, .slot_bytes = slot_bytes / kLineBytes * kLineBytes};
    segment_ = MapSegment(channel, file, layout);
    exchange_ = std::make_unique<Exchange>(
        segment_.get(), Exchange::Options{layout, channel.rank(), ranks[0].first_epoch, spin},
        settings, context_.health, waits_);
    pipes_ = std::make_unique<SharedPipes>(
        file, layout.Presences(segment_.get()),
        SharedPipes::Options{channel.rank(), layout.TotalBytes(), pipe_bytes, spin});
    engine_.Open(*pipes_);

    Log(settings, channel.rank(), LogLevel::kInfo,
        "host back end: " + std::to_string(layout.RankBytes() >> 10) + " KiB a rank in " +
            (anonymous ? "a memfd, " : "/dev/shm, ") + NameOf(isa_) + " kernels, " +
            (spin ? "waits spin briefly" : "waits sleep, as ranks outnumber CPUs"));
  }

  void Stop() override {
    engine_.CheckAllReceived();
    engine_.Close();
    pipes_.reset();
    exchange_.reset();
    segment_.reset();
  }

  void Run(const Call& call, Algorithm algorithm) override {
    if (!exchange_) throw Error(ErrorCode::kInvalidState, "the host back end is stopped");
    try {
      context_.health.Check();
      if (RunCollective(*exchange_, isa_, call, algorithm, &buffers_)) ++direct_calls_;
    } catch (...) {
      FillOutputsWithNan(call, exchange_->size());
      throw;
    }
  }

  std::chrono::nanoseconds WaitTime(int peer) override { return waits_.Of(peer); }
  uint64_t DirectCalls() override { return direct_calls_; }
  Allocator* allocator() override { return &buffers_; }
  Messenger* messenger() override { return &engine_; }

 private:
  void CheckPlacement() const {
    const int size = context_.channel.size();
    if (size > kMaxWorldSize) {
      throw Error(ErrorCode::kUnsupported, "a communicator on the CPU has at most " +
                                               std::to_string(kMaxWorldSize) + " ranks, not " +
                                               std::to_string(size));
    }
    const std::vector<Placement>& ranks = context_.topology.ranks;
    for (int rank = 1; rank < size; ++rank) {
      if (ranks[rank].machine == ranks[0].machine) continue;
      throw Error(ErrorCode::kUnsupported,
                  "rank " + std::to_string(rank) +
                      " is not on the machine of rank 0; CPU ranks must share one machine",
                  rank);
    }
  }

  BackendContext context_;
  Isa isa_ = BestIsa();
  messages::WaitTimes waits_;
  Segment segment_;
  std::unique_ptr<Exchange> exchange_;  // These two use the segment.
  std::unique_ptr<SharedPipes> pipes_;
  messages::Engine engine_;
  Buffers buffers_;
  std::atomic<uint64_t> direct_calls_ = 0;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(const BackendContext& context) {
  return std::make_unique<HostBackend>(context);
}

}  // namespace allfold::host
