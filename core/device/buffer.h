// Memory on the CPU or a GPU, for callers that have no CUDA bindings.
#ifndef ALLFOLD_CORE_DEVICE_BUFFER_H_
#define ALLFOLD_CORE_DEVICE_BUFFER_H_

#include <cstddef>
#include <cstdint>

namespace allfold::device {

class Buffer {
 public:
  Buffer(int device, size_t size);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  void* data() const { return data_; }
  size_t size() const { return size_; }

  void Write(size_t offset, const void* source, size_t size, uintptr_t stream);
  void Read(size_t offset, size_t size, uintptr_t stream, void* destination) const;

 private:
  void* At(size_t offset, size_t size) const;
  void Copy(void* destination, const void* source, size_t size, uintptr_t stream) const;

  int device_;
  size_t size_;
  void* data_ = nullptr;
};

}  // namespace allfold::device

#endif  // ALLFOLD_CORE_DEVICE_BUFFER_H_
