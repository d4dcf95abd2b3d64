// allfold as a contender, and the floors. Eager calls use unregistered buffers.
#include <allfold.h>

#include <utility>

#include "bench/gpu/contender.h"
#include "bench/gpu/kernels.h"

namespace allfold::bench {
namespace {

// Registration changes nothing for small calls.
constexpr size_t kLeastStagedBytes = size_t{256} << 10;

uintptr_t Stream(const Rank& rank) { return reinterpret_cast<uintptr_t>(rank.stream); }

class Allfold : public Contender {
 public:
  Allfold(Team& team, const Tuning& tuning, bool fused)
      : comms_(team.size()), scoped_(!tuning.staged), fused_(fused) {
    const allfold_unique_id id = client::NewId();
    // The timeout is below the watchdog's limit, so that allfold gets to name the cause.
    team.Run([&](const Rank& rank) {
      if (rank.index == 0) max_blocks_ = rank.max_blocks;
      comms_[rank.index] =
          client::Join(id, rank.index, team.size(), tuning.Configure(rank.device, "5s"));
    });
  }

  std::vector<Variant> Variants(const Case& what) override {
    if (what.operation == Operation::kAllReduce) {
      return {{Route(what, ALLFOLD_COLLECTIVE_ALL_REDUCE),
               [this, what](const Rank& rank) { AllReduce(rank, what, rank.output.get()); }}};
    }
    if (fused_) {
      return {{Route(what, ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM),
               [this, what](const Rank& rank) { Fused(rank, what); }}};
    }
    std::vector<Variant> variants;
    for (const bool dependent : {false, true}) {
      if (dependent && !HasDependentLaunch(allfold_comm_get_device(comms_[0].get()))) continue;
      // A block that starts early can keep its multiprocessor from a peer's all-reduce.
      if (dependent && 2 * what.rows > max_blocks_) continue;
      variants.push_back({dependent ? "dependent launch" : "plain launch",
                          [this, what, dependent](const Rank& rank) {
                            AllReduce(rank, what, rank.scratch.get());
                            LaunchAddAndNorm(rank, what, dependent);
                          }});
    }
    return variants;
  }

  void BeforeCapture(const Rank& rank) override {
    if (scoped_) Check(allfold_comm_begin_capture_scope(comm(rank)));
  }

  void AfterCapture(const Rank& rank) override {
    if (scoped_) Check(allfold_comm_end_capture_scope(comm(rank)));
  }

  void AfterGraph(const Rank& rank) override {
    if (scoped_) Check(allfold_comm_clear_captures(comm(rank)));
  }

  std::string Conclude() override {
    for (const Comm& each : comms_) Check(allfold_comm_check(each.get()));
    const uint64_t before = direct_calls_;
    Check(allfold_comm_get_direct_calls(comms_[0].get(), &direct_calls_));
    return direct_calls_ > before ? ", direct" : "";
  }

 private:
  allfold_comm* comm(const Rank& rank) const { return comms_[rank.index].get(); }

  std::string Route(const Case& what, allfold_collective collective) const {
    const auto route = client::RouteOf(comms_[0].get(), what.count(), what.dtype, collective);
    return allfold_algorithm_get_name(route.algorithm);
  }

  void AllReduce(const Rank& rank, const Case& what, void* output) const {
    Check(allfold_comm_all_reduce(comm(rank), rank.input.get(), what.count(), what.dtype,
                                  ALLFOLD_OP_SUM, Stream(rank), output));
  }

  void Fused(const Rank& rank, const Case& what) const {
    Check(allfold_comm_all_reduce_rms_norm(comm(rank), rank.input.get(), rank.residual.get(),
                                           rank.weight.get(), what.rows, what.width(), what.dtype,
                                           kEpsilon, Stream(rank), rank.output.get(),
                                           rank.residual_output.get()));
  }

  std::vector<Comm> comms_;
  bool scoped_;
  bool fused_;
  size_t max_blocks_ = 0;
  uint64_t direct_calls_ = 0;
};

// What no all-reduce can beat: a launch, and one pass over the data.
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

Entry MakeEntry(const Tuning& tuning, bool fused, std::function<bool(const Case&)> serves) {
  return {tuning.name, std::move(serves),
          [=](Team& team) { return std::make_unique<Allfold>(team, tuning, fused); }};
}

}  // namespace

std::vector<Entry> FloorEntries() {
  const auto all_reduce = [](const Case& what) { return what.operation == Operation::kAllReduce; };
  return {
      {"empty", all_reduce, [](Team&) { return std::make_unique<EmptyKernel>(); }, false},
      {"copy", [=](const Case& what) { return all_reduce(what) && what.mode != Mode::kHostTime; },
       [](Team&) { return std::make_unique<PlainCopy>(); }, false},
  };
}

Entry AllfoldEntry(const Tuning& tuning) {
  return MakeEntry(tuning, true, [](const Case&) { return true; });
}

std::vector<Entry> AllfoldEntries() {
  return {
      AllfoldEntry({"allfold", {}, false}),
      MakeEntry({"allfold_staged", {}, true}, true,
                [](const Case& what) {
                  return what.operation == Operation::kAllReduce && what.captured() &&
                         what.bytes >= kLeastStagedBytes;
                }),
      MakeEntry({"allfold_unfused", {}, false}, false,
                [](const Case& what) { return what.operation == Operation::kRmsNorm; }),
  };
}

}  // namespace allfold::bench
