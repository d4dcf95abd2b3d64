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

struct Mover {
  const char* name;
  void (*copy)(const Rank& rank, const void* from, size_t bytes, void* to);
};

constexpr Mover kKernel = {"a kernel", LaunchUncachedCopy};
constexpr Mover kEngine = {
    "a copy engine", [](const Rank& rank, const void* from, size_t bytes, void* to) {
      Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, rank.stream));
    }};

// To reduce N bytes through host memory, each of W ranks must write N: the shards that others add
// up, and its own sum. It must read 2 N (W - 1) / W: their parts of its shard, and their sums. This
// moves just that, in both directions at once, and no rank waits for another. Two copy engines in a
// graph may take turns, so kernels get a try too.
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
    std::vector<Variant> variants;
    for (const Mover writer : {kEngine, kKernel}) {
      for (const Mover reader : {kEngine, kKernel}) {
        variants.push_back({std::string(writer.name) + " to the host, " + reader.name + " back",
                            [=, this](const Rank& rank) { Copy(rank, writer, up, reader, down); }});
      }
    }
    return variants;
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

  void Copy(const Rank& rank, Mover writer, size_t up, Mover reader, size_t down) const {
    if (rank.index % sharers_ != 0) return LaunchEmpty(rank);
    const Link& link = links_[rank.index];
    auto* host = static_cast<char*>(link.host.get());
    auto* device = static_cast<char*>(link.device.get());
    Rank beside;
    beside.max_blocks = rank.max_blocks;
    beside.stream = link.stream.get();
    Follow(link, rank.stream, beside.stream);
    writer.copy(rank, device, up, host);
    reader.copy(beside, host + up, down, device + up);
    Follow(link, beside.stream, rank.stream);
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
