// allfold as a contender.
#include <allfold.h>

#include <utility>

#include "bench/gpu/build.h"
#include "bench/gpu/contender.h"
#include "bench/gpu/kernels.h"

namespace allfold::bench {
namespace {

// Registration changes nothing for small calls.
constexpr size_t kLeastStagedBytes = size_t{256} << 10;
// With more than two ranks, a larger one-shot through host memory only wastes the run's time.
constexpr size_t kMaxForcedOneShotBytes = size_t{1} << 20;

enum class Style : uint8_t { kPlain, kRegistered, kUnfused };

uintptr_t Handle(const Rank& rank) { return reinterpret_cast<uintptr_t>(rank.stream); }

class Allfold : public Contender {
 public:
  Allfold(Team& team, const Tuning& tuning, Style style)
      : team_(team),
        build_(tuning.library),
        comms_(team.size()),
        scoped_(!tuning.staged),
        fused_(style != Style::kUnfused) {
    const allfold_unique_id id = build_.NewId();
    team.Run([&](const Rank& rank) {
      comms_[rank.index] = build_.Join(id, rank.index, team.size(), rank.device, tuning.options);
      if (style != Style::kRegistered) return;
      for (const void* buffer : {rank.input.get(), rank.output.get()}) {
        build_.Check(build_.comm_register_buffer(comm(rank), buffer, team.max_bytes()));
      }
    });
  }

  std::vector<Variant> Variants(const Case& what) override {
    if (what.operation == Operation::kAllReduce) {
      const Variant apart =
          Routed(what, ALLFOLD_COLLECTIVE_ALL_REDUCE,
                 [this, what](const Rank& rank) { AllReduce(rank, what, rank.output.get()); });
      if (!MayWorkInPlace(what)) return {apart};
      return {apart,
              {apart.name + ", in place",
               [this, what](const Rank& rank) { AllReduce(rank, what, rank.input.get()); },
               apart.one_shot, true}};
    }
    if (fused_) {
      return {Routed(what, ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM,
                     [this, what](const Rank& rank) { Fused(rank, what); })};
    }
    const Rank& first = team_.ranks().front();
    std::vector<Variant> variants;
    for (const bool dependent : {false, true}) {
      if (dependent && !HasDependentLaunch(first.device)) continue;
      // A block that starts early can keep its multiprocessor from a peer's all-reduce.
      if (dependent && std::cmp_greater(2 * what.rows, first.max_blocks)) continue;
      variants.push_back({dependent ? "dependent launch" : "plain launch",
                          [this, what, dependent](const Rank& rank) {
                            AllReduce(rank, what, rank.scratch.get());
                            LaunchAddAndNorm(rank, what, dependent);
                          }});
    }
    return variants;
  }

  void BeforeCapture(const Rank& rank) override {
    if (scoped_) build_.Check(build_.comm_begin_capture_scope(comm(rank)));
  }

  void AfterCapture(const Rank& rank) override {
    if (scoped_) build_.Check(build_.comm_end_capture_scope(comm(rank)));
  }

  void AfterGraph(const Rank& rank) override {
    if (scoped_) build_.Check(build_.comm_clear_captures(comm(rank)));
  }

  std::string Conclude() override {
    for (const Build::Comm& each : comms_) build_.Check(build_.comm_check(each.get()));
    const uint64_t before = direct_calls_;
    build_.Check(build_.comm_get_direct_calls(comms_[0].get(), &direct_calls_));
    return direct_calls_ > before ? ", direct" : "";
  }

 private:
  allfold_comm* comm(const Rank& rank) const { return comms_[rank.index].get(); }

  Variant Routed(const Case& what, allfold_collective collective, RankFunction call) const {
    allfold_route route;
    build_.Check(
        build_.comm_get_route(comms_[0].get(), collective, what.count(), what.dtype, &route));
    return {build_.algorithm_get_name(route.algorithm), std::move(call),
            route.algorithm == ALLFOLD_ALGORITHM_ONE_SHOT};
  }

  void AllReduce(const Rank& rank, const Case& what, void* output) const {
    build_.Check(build_.comm_all_reduce(comm(rank), rank.input.get(), what.count(), what.dtype,
                                        ALLFOLD_OP_SUM, Handle(rank), output));
  }

  void Fused(const Rank& rank, const Case& what) const {
    build_.Check(build_.comm_all_reduce_rms_norm(comm(rank), rank.input.get(), rank.residual.get(),
                                                 rank.weight.get(), what.rows, what.width(),
                                                 what.dtype, kEpsilon, Handle(rank),
                                                 rank.output.get(), rank.residual_output.get()));
  }

  const Team& team_;
  Build build_;
  std::vector<Build::Comm> comms_;
  bool scoped_;
  bool fused_;
  uint64_t direct_calls_ = 0;
};

Entry MakeEntry(const Tuning& tuning, Style style, std::function<bool(const Case&)> serves) {
  return {tuning.name, std::move(serves),
          [=](Team& team) { return std::make_unique<Allfold>(team, tuning, style); }};
}

// Outside a capture scope, so that no call goes straight to a peer's buffer.
Tuning ThroughHost(Tuning tuning) {
  tuning.options.emplace(tuning.options.begin(), "workspace_memory", "host");
  tuning.staged = true;
  return tuning;
}

bool Takes(const Tuning& tuning) {
  try {
    Build(tuning.library).Configure(tuning.options);
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

}  // namespace

std::vector<Entry> AllfoldEntries(const Tuning& tuning) {
  Build(tuning.library).Configure(tuning.options);  // A wrong path or option ends the run at once.
  const auto on_host = [](const Case& what) { return what.mode == Mode::kHostMemory; };
  std::vector<Entry> entries = {MakeEntry(tuning, Style::kPlain, std::not_fn(on_host))};
  // An older build has no such route.
  if (Takes(ThroughHost(tuning))) {
    entries.push_back(MakeEntry(ThroughHost(tuning), Style::kPlain, on_host));
  }
  return entries;
}

std::vector<Entry> AllfoldEntries() {
  std::vector<Entry> entries = AllfoldEntries({"allfold", {}, false});
  entries.push_back(MakeEntry({"allfold_staged", {}, true}, Style::kPlain, [](const Case& what) {
    return what.operation == Operation::kAllReduce && what.mode == Mode::kGraph &&
           what.bytes >= kLeastStagedBytes;
  }));
  entries.push_back(MakeEntry({"allfold_registered", {}, false}, Style::kRegistered,
                              [](const Case& what) { return what.mode == Mode::kEager; }));
  entries.push_back(
      MakeEntry({"allfold_unfused", {}, false}, Style::kUnfused,
                [](const Case& what) { return what.operation == Operation::kRmsNorm; }));
  for (const std::string algorithm : {"one_shot", "two_shot", "chunked"}) {
    const bool limited = algorithm == "one_shot";
    entries.push_back(MakeEntry(ThroughHost({"allfold_" + algorithm, {{"algorithm", algorithm}}}),
                                Style::kPlain, [limited](const Case& what) {
                                  return what.mode == Mode::kHostMemory &&
                                         (!limited || what.ranks == 2 ||
                                          what.bytes <= kMaxForcedOneShotBytes);
                                }));
  }
  return entries;
}

}  // namespace allfold::bench
