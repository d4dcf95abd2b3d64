#include "bench/case.h"

#include <algorithm>
#include <charconv>
#include <set>
#include <stdexcept>
#include <string_view>

namespace allfold::bench {
namespace {

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = kKiB * kKiB;

size_t ParseSize(std::string_view text) {
  size_t number = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  const std::string_view suffix = text.substr(end - text.data());
  size_t unit = suffix.empty() ? 1 : 0;
  if (suffix == "K") unit = kKiB;
  if (suffix == "M") unit = kMiB;
  // The peers' kernels take whole 16-byte vectors, and index them with an int.
  if (unit == 0 || number == 0 || number > 256 * kMiB / unit || number * unit % 16 != 0) {
    throw std::invalid_argument("'" + std::string(text) +
                                "' is not a size: give a multiple of 16 up to 256M, such as 8K");
  }
  return number * unit;
}

}  // namespace

std::string Name(Operation operation) {
  return operation == Operation::kAllReduce ? "all_reduce" : "rms_norm";
}

std::string Name(Mode mode) {
  switch (mode) {
    case Mode::kGraph:
      return "graph";
    case Mode::kAfterKernel:
      return "after_kernel";
    case Mode::kEager:
      return "eager";
    case Mode::kHostTime:
      return "host_time";
    case Mode::kCpu:
      return "cpu";
  }
  return "unknown";
}

std::string Name(allfold_dtype dtype) {
  return dtype == ALLFOLD_DTYPE_FLOAT32 ? "float32" : "bfloat16";
}

std::string SizeName(size_t bytes) {
  if (bytes % kMiB == 0) return std::to_string(bytes / kMiB) + "M";
  if (bytes % kKiB == 0) return std::to_string(bytes / kKiB) + "K";
  return std::to_string(bytes);
}

std::vector<size_t> ParseSizes(const std::vector<std::string>& items) {
  std::set<size_t> sizes;
  for (const std::string_view item : items) {
    const size_t colon = item.find(':');
    const size_t first = ParseSize(item.substr(0, colon));
    const size_t last = colon == std::string_view::npos ? first : ParseSize(item.substr(colon + 1));
    if (last < first) throw std::invalid_argument("the range " + std::string(item) + " is empty");
    for (size_t size = first; size <= last; size *= 2) sizes.insert(size);
  }
  return {sizes.begin(), sizes.end()};
}

double Median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

void Check(allfold_error* error) {
  if (error == nullptr) return;
  const std::string message = allfold_error_get_message(error);
  allfold_error_free(error);
  throw std::runtime_error(message);
}

}  // namespace allfold::bench
