#include "core/device/buffer.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <string>
#include <tuple>
#include <utility>

#include "core/base/error.h"
#include "core/config/settings.h"
#include "core/device/devices.h"
#include "core/device/runtime.h"
#include "core/device/stream.h"

namespace allfold::device {
namespace {

constexpr size_t kAlignment = 256;  // As cudaMalloc's.

}  // namespace

Buffer::Buffer(int device, size_t size) : device_(device), size_(size) {
  if (device != kCpuDevice) CheckOrdinal(device);
  if (size == 0) return;
  const std::string doing = "allocating " + std::to_string(size) + " bytes";
  const Scope scope(device);
  if (device != kCpuDevice) {
    Check(cudaMalloc(&data_, size), doing.c_str());
  } else if (posix_memalign(&data_, kAlignment, size) != 0) {
    throw SystemError(doing, ENOMEM);
  }
}

Buffer::Buffer(int device, size_t size, std::shared_ptr<void> memory)
    : device_(device),
      size_(size),
      data_(memory.get()),
      adopted_(std::make_unique<std::shared_ptr<void>>(std::move(memory))),
      adopter_(getpid()) {}

bool Buffer::IsLostToFork() const { return adopted_ && adopter_ != getpid(); }

Buffer::~Buffer() {
  if (adopted_) {
    if (IsLostToFork()) std::ignore = adopted_.release();
  } else if (device_ == kCpuDevice) {
    std::free(data_);
  } else if (data_ != nullptr) {
    ReleaseOn(device_, [&] { Check(cudaFree(data_), "releasing a buffer"); });
  }
}

void Buffer::Write(size_t offset, const void* source, size_t size, uintptr_t stream) {
  Copy(At(offset, size), source, size, stream);
}

void Buffer::Read(size_t offset, size_t size, uintptr_t stream, void* destination) const {
  Copy(destination, At(offset, size), size, stream);
}

void* Buffer::At(size_t offset, size_t size) const {
  if (IsLostToFork()) {
    throw Error(ErrorCode::kInvalidState,
                "a symmetric buffer cannot be used in a process that was forked after it was made");
  }
  if (offset > size_ || size > size_ - offset) {
    throw Error(ErrorCode::kInvalidArgument,
                std::to_string(size) + " bytes at offset " + std::to_string(offset) +
                    " do not fit a buffer of size " + std::to_string(size_));
  }
  return static_cast<char*>(data_) + offset;
}

void Buffer::Copy(void* destination, const void* source, size_t size, uintptr_t stream) const {
  if (size == 0) return;
  if (device_ == kCpuDevice) {
    std::memmove(destination, source, size);
    return;
  }
  const Scope scope(device_);
  CheckNotCapturing(stream);
  // A copy of pageable memory that queued behind a waiting collective could hold up the driver's
  // staging buffers, which a peer in this process may need before it makes its call.
  Check(cudaStreamSynchronize(AsStream(stream)), "waiting for the stream");
  Check(cudaMemcpyAsync(destination, source, size, cudaMemcpyDefault, AsStream(stream)),
        "copying a buffer");
  Check(cudaStreamSynchronize(AsStream(stream)), "copying a buffer");
}

}  // namespace allfold::device
