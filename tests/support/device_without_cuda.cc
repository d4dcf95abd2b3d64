// device.h in a build without CUDA, where only the CPU's layouts run.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wunused-private-field"
#endif

#include <cstring>
#include <utility>

#include "tests/support/board.h"
#include "tests/support/check.h"
#include "tests/support/device.h"

namespace allfold::multirank {
namespace {

using Work = std::function<void()>;

[[noreturn]] void NeedCuda() { Fail("the suite was built without CUDA"); }

}  // namespace

void UseDevice(int device) {
  if (device != ALLFOLD_DEVICE_CPU) NeedCuda();
}

int64_t GpuBytesInUse() { NeedCuda(); }

Stream::Stream(int device) { UseDevice(device); }
Stream::Stream(int, int) { NeedCuda(); }
Stream::~Stream() {}  // NOLINT(modernize-use-equals-default)

void Stream::Copy(uint8_t* to, const uint8_t* from, size_t bytes) const {
  if (bytes != 0) std::memcpy(to, from, bytes);
}

void Stream::CopyLate(uint8_t* to, const uint8_t* from, size_t bytes) const {
  Delay(100);
  Copy(to, from, bytes);
}

void Stream::Fill(uint8_t* to, uint8_t value, size_t bytes) const {
  if (bytes != 0) std::memset(to, value, bytes);
}

void Stream::Delay(int microseconds) const { Sleep(1e-6 * microseconds); }
void Stream::Drain() const {}
void Stream::Follow(const Stream&) const { NeedCuda(); }

Memory::Memory(int device, const Stream&, size_t bytes, MemoryKind) : size_(WholePages(bytes)) {
  UseDevice(device);
  AllocateOnCpu();
}

ExpandableSegment::ExpandableSegment(int device, size_t) : device_(device) { NeedCuda(); }
ExpandableSegment::~ExpandableSegment() {}  // NOLINT(modernize-use-equals-default)
void ExpandableSegment::Replace(size_t) { NeedCuda(); }
void ExpandableSegment::Swap(size_t, size_t) { NeedCuda(); }

Graph::Graph(const Stream& stream, Work work, CaptureMode)
    : stream_(stream), work_(std::move(work)) {}
Graph::~Graph() {}  // NOLINT(modernize-use-equals-default)
void Graph::Launch(const Stream&) const { work_(); }

void CaptureConditionally(const Stream&, const Stream&, const Work&) { NeedCuda(); }
void WithGraphMemory(const Stream&, const Work&) { NeedCuda(); }
void CaptureInVain(const Stream&, const Work&) {}

}  // namespace allfold::multirank
