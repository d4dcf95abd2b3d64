// What the harness needs from anything that it times, and the timing itself.
#ifndef ALLFOLD_BENCH_GPU_CONTENDER_H_
#define ALLFOLD_BENCH_GPU_CONTENDER_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bench/case.h"
#include "bench/flags.h"
#include "bench/gpu/team.h"

namespace allfold::bench {

// One way to carry out a case.
struct Variant {
  std::string name;
  RankFunction call;      // Puts one call on the rank's stream, and never waits for the device.
  bool one_shot = false;  // Each rank's whole input goes to every peer.
  bool in_place = false;  // The result replaces the input.
};

// SGLang's fastest large calls in a graph work in place, which halves the memory that they touch.
// So there every contender that can do so gets to try it.
inline bool MayWorkInPlace(const Case& what) {
  return what.on_gpu() && what.captured() && what.bytes >= size_t{256} << 10;
}

// Made and destroyed while no kernel runs.
class Contender {
 public:
  virtual ~Contender() = default;

  // The harness tries each, and times the fastest. None means that the case cannot be resident.
  virtual std::vector<Variant> Variants(const Case& what) = 0;

  // Called on every rank's thread at once: around a capture, and after its graph is destroyed.
  virtual void BeforeCapture(const Rank& /*rank*/) {}
  virtual void AfterCapture(const Rank& /*rank*/) {}
  virtual void AfterGraph(const Rank& /*rank*/) {}

  // Called after a case. Throws an asynchronous error, or returns what to add to the variant's
  // name.
  virtual std::string Conclude() { return ""; }
};

struct Entry {
  std::string name;
  std::function<bool(const Case&)> serves;
  std::function<std::unique_ptr<Contender>(Team&)> make;
  bool reduces = true;  // The floors have no result to check.
};

// An empty kernel, a copy of the same bytes, and copies of those that must cross to the host.
std::vector<Entry> FloorEntries();

// allfold as shipped, and in the other ways that docs/performance.md lists.
std::vector<Entry> AllfoldEntries();
std::vector<Entry> AllfoldEntries(const Tuning& tuning);

// With ordinary and with symmetric buffers. Sets NCCL's environment, so call it before any thread
// starts.
std::vector<Entry> NcclEntries(const std::string& library, bool shares_gpu);

// vLLM's, TensorRT-LLM's and SGLang's kernels, in a build that has them.
std::vector<Entry> EngineEntries();

// Picks the fastest variant in a short trial, then takes the median of `repeats` runs, each as long
// as its slowest rank. If that is a one-shot, the fastest of the others is timed too. With
// `verify`, a wrong result is the Result's error. After an exception the contender is not to be
// used again.
Result Measure(Team& team, Contender& contender, const Case& what, int repeats, bool verify);

// Keeps the GPUs busy for long enough to raise their clocks.
void WarmUp(Team& team);

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_GPU_CONTENDER_H_
