// What no all-reduce can beat: a launch, one pass over the data, and the link's own speed.
#include "bench/gpu/contender.h"
#include "bench/gpu/kernels.h"

namespace allfold::bench {
namespace {

constexpr size_t kLeastLinkBytes = size_t{1} << 20;  // Below it, starting a copy is what counts.

class EmptyKernel : public Contender {
  std::vector<Variant> Variants(const Case& /*what*/) override { return {{"", LaunchEmpty}}; }
};

class PlainCopy : public Contender {
  std::vector<Variant> Variants(const Case& what) override {
    return {{"", [bytes = what.bytes](const Rank& rank) {
               LaunchCopy(rank, rank.input.get(), bytes, rank.output.get());
             }}};
  }
};

// To reduce N bytes through host memory, each of W ranks must write N: the shards that others add
// up, and its own sum. It must read 2 N (W - 1) / W: their parts of its shard, and their sums. The
// copy engines move just that, in both directions at once, and no rank waits for another.
class LinkCopy : public Contender {
 public:
  explicit LinkCopy(Team& team) : team_(team), sharers_(team.shares_gpu() ? team.size() : 1) {}

  // Of the ranks that share a link, the first copies for all.
  std::vector<Variant> Variants(const Case& what) override {
    const size_t up = what.bytes * sharers_;
    const size_t down = 2 * up * (what.ranks - 1) / what.ranks;
    links_.clear();
    team_.ForEach([&](const Rank& rank) {
      if (rank.index % sharers_ != 0) return;
      void* host = nullptr;
      Check(cudaMallocHost(&host, up + down));
      links_.push_back({DeviceMemory(host, cudaFreeHost), Allocate(up + down), NewStream(),
                        NewEvent(cudaEventDisableTiming)});
    });
    return {{"copy engines", [this, up, down](const Rank& rank) {
               if (rank.index % sharers_ != 0) return LaunchEmpty(rank);
               const Link& link = links_[rank.index];
               auto* host = static_cast<char*>(link.host.get());
               auto* device = static_cast<char*>(link.device.get());
               Follow(link, rank.stream, link.stream.get());
               Check(cudaMemcpyAsync(host, device, up, cudaMemcpyDeviceToHost, rank.stream));
               Check(cudaMemcpyAsync(device + up, host + up, down, cudaMemcpyHostToDevice,
                                     link.stream.get()));
               Follow(link, link.stream.get(), rank.stream);
             }}};
  }

 private:
  struct Link {
    DeviceMemory host, device;
    Stream stream;
    Event event;
  };

  static void Follow(const Link& link, cudaStream_t leader, cudaStream_t follower) {
    Check(cudaEventRecord(link.event.get(), leader));
    Check(cudaStreamWaitEvent(follower, link.event.get()));
  }

  const Team& team_;
  int sharers_;
  std::vector<Link> links_;
};

}  // namespace

std::vector<Entry> FloorEntries() {
  const auto on_gpu = [](const Case& what) {
    return what.operation == Operation::kAllReduce && what.on_gpu();
  };
  const auto on_link = [](const Case& what) {
    return what.mode == Mode::kHostMemory && what.bytes >= kLeastLinkBytes;
  };
  return {
      {"empty", on_gpu, [](Team&) { return std::make_unique<EmptyKernel>(); }, false},
      {"copy", on_gpu, [](Team&) { return std::make_unique<PlainCopy>(); }, false},
      {"copy", on_link, [](Team& team) { return std::make_unique<LinkCopy>(team); }, false},
  };
}

}  // namespace allfold::bench
