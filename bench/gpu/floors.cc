// What no all-reduce can beat: a launch, and one pass over the data.
#include "bench/gpu/contender.h"
#include "bench/gpu/kernels.h"

namespace allfold::bench {
namespace {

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

}  // namespace

std::vector<Entry> FloorEntries() {
  const auto all_reduce = [](const Case& what) { return what.operation == Operation::kAllReduce; };
  return {
      {"empty", all_reduce, [](Team&) { return std::make_unique<EmptyKernel>(); }, false},
      {"copy", [=](const Case& what) { return all_reduce(what) && what.mode != Mode::kHostTime; },
       [](Team&) { return std::make_unique<PlainCopy>(); }, false},
  };
}

}  // namespace allfold::bench
