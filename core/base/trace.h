// NVTX ranges, which cost a branch when no profiler is attached.
#ifndef ALLFOLD_CORE_BASE_TRACE_H_
#define ALLFOLD_CORE_BASE_TRACE_H_

#include <cstdint>

namespace allfold {

class TraceRange {
 public:
  explicit TraceRange(const char* name, uint64_t bytes = 0);
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange();
};

}  // namespace allfold

#endif  // ALLFOLD_CORE_BASE_TRACE_H_
