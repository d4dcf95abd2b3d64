// The part of device.h's Memory that needs no CUDA.
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "tests/support/check.h"
#include "tests/support/device.h"

namespace allfold::multirank {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

}  // namespace

size_t Memory::WholePages(size_t bytes) { return (bytes + kHugePage - 1) / kHugePage * kHugePage; }

void Memory::AllocateOnCpu() {
  data_ = static_cast<uint8_t*>(std::aligned_alloc(kHugePage, size_));
  mirror_ = static_cast<uint8_t*>(std::aligned_alloc(256, std::min(size_, kMaxMirror)));
  Require(data_ != nullptr && mirror_ != nullptr, Text(size_, " bytes of free memory"));
  if (size_ > kMaxMirror) madvise(data_, size_, MADV_HUGEPAGE);
  free_ = [this, data = data_] {
    std::free(data);
    std::free(mirror_);
  };
}

Memory::~Memory() { free_(); }

size_t Memory::Reserve(size_t bytes) {
  const size_t offset = reserved_ends_.empty() ? 0 : reserved_ends_.back();
  if (offset + bytes > std::min(size_, kMaxMirror)) {
    Fail(Text("the scenario needs ", offset + bytes, " bytes, but has ", size_));
  }
  reserved_ends_.push_back(offset + bytes);
  return offset;
}

void Memory::Release(size_t offset, size_t bytes) { std::erase(reserved_ends_, offset + bytes); }

}  // namespace allfold::multirank
