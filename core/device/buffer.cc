#include "core/device/buffer.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <string>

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

Buffer::~Buffer() {
  if (device_ == kCpuDevice) {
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
