#include "bench/gpu/model/calls.h"

#include <algorithm>
#include <span>

namespace allfold::bench {
namespace {

bool Has(const KernelRun& run, std::string_view part) {
  return run.name.find(part) != std::string_view::npos;
}

double Microseconds(int64_t from, int64_t to) { return 1e-3 * static_cast<double>(to - from); }

}  // namespace

std::vector<CallTime> FindCalls(const std::vector<KernelRun>& runs) {
  std::vector<CallTime> calls;
  const KernelRun* before = nullptr;
  for (const KernelRun& run : runs) {
    if (!Has(run, "decoder_kernels")) continue;
    if (before != nullptr && &run > before + 1 && !Has(run, "Embed")) {
      const std::span call(before + 1, &run);
      const int64_t start = call.front().start;
      const int64_t end = std::ranges::max(call, {}, &KernelRun::end).end;
      calls.push_back({Microseconds(before->end, start), Microseconds(start, end),
                       Microseconds(end, run.start)});
    }
    before = &run;
  }
  return calls;
}

CallTime Typical(const std::vector<CallTime>& one, const std::vector<CallTime>& other) {
  std::vector<CallTime> calls;
  calls.reserve(one.size());
  for (size_t i = 0; i < one.size(); ++i) {
    calls.push_back(one[i].total() <= other.at(i).total() ? one[i] : other[i]);
  }
  std::ranges::sort(calls, {}, &CallTime::total);
  const size_t quarter = calls.size() / 4;
  const size_t count = calls.size() - 2 * quarter;
  CallTime mean;
  for (const CallTime& call : std::span(calls).subspan(quarter, count)) {
    mean.gap_before += call.gap_before / static_cast<double>(count);
    mean.duration += call.duration / static_cast<double>(count);
    mean.gap_after += call.gap_after / static_cast<double>(count);
  }
  return mean;
}

}  // namespace allfold::bench
