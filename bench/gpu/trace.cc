#include "bench/gpu/trace.h"

#include <cxxabi.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <memory>
#include <mutex>
#include <set>
#include <stdexcept>
#include <utility>

#include "bench/library.h"

namespace allfold::bench {
namespace {

constexpr uint32_t kConcurrentKernel = 10;  // The kind of activity that does not serialise kernels.
constexpr size_t kBufferBytes = size_t{4} << 20;

// The start of CUpti_ActivityKernel, which its versions only ever add to.
struct KernelRecord {
  uint32_t kind;
  std::array<uint32_t, 3> cache_settings;
  uint64_t start, end, completed;
  uint32_t device, context, stream;
  std::array<int32_t, 3> grid, block;
  std::array<uint32_t, 5> memory_and_correlation;
  int64_t grid_id;
  const char* name;
};

// CUPTI's callbacks take no context.
struct Output {
  std::mutex mutex;
  std::set<std::string, std::less<>> names;
  std::vector<KernelRun> runs;
  int (*next_record)(uint8_t*, size_t, KernelRecord**) = nullptr;
  int (*flush)(uint32_t) = nullptr;
};

Output& output() {
  static auto* const instance = new Output;
  return *instance;
}

void Keep(const KernelRecord& kernel, Output& out) {
  auto name = out.names.find(std::string_view(kernel.name));
  if (name == out.names.end()) name = out.names.emplace(kernel.name).first;
  out.runs.push_back({*name, static_cast<int64_t>(kernel.start), static_cast<int64_t>(kernel.end),
                      kernel.device, kernel.stream, kernel.grid[0], kernel.block[0]});
}

void Lend(uint8_t** buffer, size_t* size, size_t* max_records) {
  *buffer = new uint8_t[kBufferBytes];
  *size = kBufferBytes;
  *max_records = 0;
}

void Collect(void* /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*size*/,
             size_t filled) {
  Output& out = output();
  const std::scoped_lock lock(out.mutex);
  for (KernelRecord* record = nullptr; out.next_record(buffer, filled, &record) == 0;) {
    if (record->kind == kConcurrentKernel && record->name != nullptr) Keep(*record, out);
  }
  delete[] buffer;
}

// Any CUPTI that suits the driver will do, whichever toolkit built this program.
Library LoadCupti() {
  for (const char* name : {"libcupti.so.13", "libcupti.so.12", "libcupti.so"}) {
    try {
      return Library(name);
    } catch (const std::runtime_error&) {
      continue;
    }
  }
  throw std::runtime_error("tracing needs libcupti.so, and LD_LIBRARY_PATH does not lead to one");
}

}  // namespace

void StartRecording() {
  const Library cupti = LoadCupti();
  Output& out = output();
  out.next_record = cupti.Find<int(uint8_t*, size_t, KernelRecord**)>("cuptiActivityGetNextRecord");
  out.flush = cupti.Find<int(uint32_t)>("cuptiActivityFlushAll");
  int status = cupti.Find<int(decltype(&Lend), decltype(&Collect))>(
      "cuptiActivityRegisterCallbacks")(Lend, Collect);
  if (status == 0) status = cupti.Find<int(uint32_t)>("cuptiActivityEnable")(kConcurrentKernel);
  if (status != 0) throw std::runtime_error("CUPTI gave error " + std::to_string(status));
}

std::vector<KernelRun> TakeRecorded() {
  Output& out = output();
  out.flush(1);
  const std::scoped_lock lock(out.mutex);
  std::ranges::sort(out.runs, {}, &KernelRun::start);
  return std::exchange(out.runs, {});
}

Trace::Trace(const std::string& path) : file_(path) {
  if (!file_) throw std::runtime_error("cannot write " + path);
  StartRecording();
}

Trace::~Trace() {
  const std::vector<KernelRun> runs = TakeRecorded();
  file_ << std::fixed << std::setprecision(3) << "[\n";
  for (const KernelRun& run : runs) {
    const std::string name(run.name);
    const std::unique_ptr<char, void (*)(void*)> readable(
        abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr), std::free);
    file_ << R"({"ph":"X","name":)" << std::quoted(readable ? readable.get() : name.c_str())
          << R"(,"pid":)" << run.device << R"(,"tid":)" << run.stream << R"(,"ts":)"
          << 1e-3 * static_cast<double>(run.start - runs.front().start) << R"(,"dur":)"
          << 1e-3 * static_cast<double>(run.end - run.start) << R"(,"args":{"blocks":)"
          << run.blocks << R"(,"threads":)" << run.threads << "}},\n";
  }
  file_ << R"({"ph":"M","name":"process_name","pid":0,"args":{"name":"GPU 0"}}])" << '\n';
}

}  // namespace allfold::bench
