// NCCL as a contender: its peer-memory path, and its kernels for symmetric memory.
#include <algorithm>
#include <array>
#include <set>

#include "bench/gpu/contender.h"
#include "bench/gpu/nccl_library.h"

namespace allfold::bench {
namespace {

constexpr size_t kKiB = 1024;

struct Algorithm {
  const char* name;
  bool symmetric, one_shot;
  size_t least, most;  // Far beyond the sizes at which it can win.
};

constexpr std::array<Algorithm, 5> kAlgorithms = {{
    {"RING_LL", false, false, 64 * kKiB, 4096 * kKiB},
    {"RING_LL128", false, false, 64 * kKiB, SIZE_MAX},
    {"RING_SIMPLE", false, false, 256 * kKiB, SIZE_MAX},
    {"SYMK_AGxLL_R", true, true, 0, 2048 * kKiB},
    {"SYMK_RSxLD_AGxST", true, false, 16 * kKiB, SIZE_MAX},
}};

class Nccl : public Contender {
 public:
  Nccl(Team& team, const std::string& library, bool symmetric)
      : team_(team), nccl_(library), members_(team.size()), symmetric_(symmetric) {
    const NcclLibrary::UniqueId id = nccl_.NewId();
    team.Run([&](const Rank& rank) {
      // The ordinary kernels use fewer of their blocks for small calls; the symmetric ones do not.
      const int share = team.shares_gpu() || symmetric ? rank.max_blocks : 0;
      members_[rank.index].comm = nccl_.Join(id, rank.index, team.size(), share, !symmetric);
    });
    if (!symmetric_) return;
    for (const int which : {0, 1}) {
      team.Run([&](const Rank& rank) {
        members_[rank.index].buffers.at(which) = nccl_.Allocate(team.max_bytes());
      });
      team.Run([&](const Rank& rank) {
        Member& member = members_[rank.index];
        member.windows.at(which) =
            nccl_.Register(member.comm, member.buffers.at(which).get(), team.max_bytes());
      });
    }
    SwapBuffers();
  }

  ~Nccl() override {
    if (symmetric_) SwapBuffers();
    try {
      team_.Run([this](const Rank& rank) {
        const Member& member = members_[rank.index];
        for (void* window : member.windows) {
          if (window != nullptr) nccl_.Deregister(member.comm, window);
        }
        nccl_.Destroy(member.comm);
      });
    } catch (...) {  // NOLINT(bugprone-empty-catch): the times are taken, and checked.
    }
  }

  std::vector<Variant> Variants(const Case& what) override {
    std::vector<Variant> variants;
    Add(what, false, variants);
    if (MayWorkInPlace(what)) Add(what, true, variants);
    return variants;
  }

 private:
  struct Member {
    void* comm = nullptr;
    std::array<DeviceMemory, 2> buffers;  // While it lives, the team's own input and output.
    std::array<void*, 2> windows = {};
  };

  void Add(const Case& what, bool in_place, std::vector<Variant>& variants) const {
    const std::string prefix = nccl_.Version() + (in_place ? ", in place, " : ", ");
    const auto sum = [this, what, in_place](const Rank& rank, const auto&... choice) {
      nccl_.Sum(members_[rank.index].comm, rank.input.get(), what.count(), what.dtype, rank.stream,
                choice..., (in_place ? rank.input : rank.output).get());
    };
    variants.push_back({prefix + "its own choice", sum, false, in_place});
    for (const Algorithm& algorithm : kAlgorithms) {
      if (!nccl_.TakesChoices() || algorithm.symmetric != symmetric_) continue;
      if (what.bytes < algorithm.least || what.bytes > algorithm.most) continue;
      for (const int blocks : BlockCounts(what)) {
        const NcclLibrary::Choice choice = {algorithm.name, blocks};
        variants.push_back({prefix + algorithm.name +
                                (blocks > 0 ? ", " + std::to_string(blocks) + " blocks" : ""),
                            [=](const Rank& rank) { sum(rank, choice); }, algorithm.one_shot,
                            in_place});
      }
    }
  }

  // NCCL's model spares multiprocessors, and so may pick fewer than is fastest.
  std::set<int> BlockCounts(const Case& what) const {
    if (!symmetric_) return {0};
    const size_t most = NcclLibrary::MostBlocks(team_.ranks()[0].max_blocks);
    std::set<int> counts;
    for (const size_t each : {kKiB, 4 * kKiB, 32 * kKiB}) {
      counts.insert(static_cast<int>(std::clamp<size_t>(what.bytes / each, 1, most)));
    }
    return counts;
  }

  void SwapBuffers() {
    for (int index = 0; index < team_.size(); ++index) {
      team_.SwapBuffers(index, members_[index].buffers[0], members_[index].buffers[1]);
    }
  }

  Team& team_;
  NcclLibrary nccl_;
  std::vector<Member> members_;
  bool symmetric_;
};

}  // namespace

std::vector<Entry> NcclEntries(const std::string& library, bool shares_gpu) {
  NcclLibrary::Prepare(shares_gpu);
  const auto serves = [](const Case& what) {
    return what.operation == Operation::kAllReduce && what.on_gpu();
  };
  return {
      {"nccl", serves, [=](Team& team) { return std::make_unique<Nccl>(team, library, false); }},
      {"nccl_symmetric", serves,
       [=](Team& team) { return std::make_unique<Nccl>(team, library, true); }}};
}

}  // namespace allfold::bench
