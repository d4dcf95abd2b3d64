#include "bench/case.h"

#include <algorithm>
#include <array>

#include "client/reference.h"

namespace allfold::bench {

std::string Name(Operation operation) {
  return operation == Operation::kAllReduce ? "all_reduce" : "rms_norm";
}

std::string Name(Mode mode) {
  constexpr std::array kNames = {"graph",       "after_kernel", "eager", "host_time",
                                 "host_memory", "model",        "cpu"};
  return kNames.at(static_cast<size_t>(mode));
}

std::string Name(allfold_dtype dtype) { return NameOf(static_cast<reference::Type>(dtype)); }

double Median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

}  // namespace allfold::bench
