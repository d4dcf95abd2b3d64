#include "bench/gpu/trace.h"

#include <cuda_runtime_api.h>
#include <cxxabi.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <memory>
#include <mutex>
#include <stdexcept>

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
  std::ofstream file;
  uint64_t origin = 0;
  int (*next_record)(uint8_t*, size_t, KernelRecord**) = nullptr;
  int (*flush)(uint32_t) = nullptr;
};

Output& output() {
  static auto* const instance = new Output;
  return *instance;
}

void Write(const KernelRecord& kernel, Output& out) {
  const std::unique_ptr<char, void (*)(void*)> readable(
      abi::__cxa_demangle(kernel.name, nullptr, nullptr, nullptr), std::free);
  if (out.origin == 0) out.origin = kernel.start;
  const auto start = static_cast<int64_t>(kernel.start - out.origin);
  out.file << R"({"ph":"X","name":)" << std::quoted(readable ? readable.get() : kernel.name)
           << R"(,"pid":)" << kernel.device << R"(,"tid":)" << kernel.stream << R"(,"ts":)"
           << 1e-3 * static_cast<double>(start) << R"(,"dur":)"
           << 1e-3 * static_cast<double>(kernel.end - kernel.start) << R"(,"args":{"blocks":)"
           << kernel.grid[0] << R"(,"threads":)" << kernel.block[0] << "}},\n";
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
    if (record->kind == kConcurrentKernel && record->name != nullptr) Write(*record, out);
  }
  delete[] buffer;
}

}  // namespace

Trace::Trace(const std::string& path) {
  const Library cupti("libcupti.so." + std::to_string(CUDART_VERSION / 1000));
  Output& out = output();
  out.next_record = cupti.Find<int(uint8_t*, size_t, KernelRecord**)>("cuptiActivityGetNextRecord");
  out.flush = cupti.Find<int(uint32_t)>("cuptiActivityFlushAll");
  out.file.open(path);
  if (!out.file) throw std::runtime_error("cannot write " + path);
  out.file << std::fixed << std::setprecision(3) << "[\n";
  int status = cupti.Find<int(decltype(&Lend), decltype(&Collect))>(
      "cuptiActivityRegisterCallbacks")(Lend, Collect);
  if (status == 0) status = cupti.Find<int(uint32_t)>("cuptiActivityEnable")(kConcurrentKernel);
  if (status != 0) throw std::runtime_error("CUPTI gave error " + std::to_string(status));
}

Trace::~Trace() {
  Output& out = output();
  out.flush(1);
  const std::scoped_lock lock(out.mutex);
  out.file << R"({"ph":"M","name":"process_name","pid":0,"args":{"name":"GPU 0"}}])" << '\n';
  out.file.close();
}

}  // namespace allfold::bench
