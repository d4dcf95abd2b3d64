// Memory on the CPU or a GPU, for callers that have no CUDA bindings.
#ifndef ALLFOLD_CORE_DEVICE_BUFFER_H_
#define ALLFOLD_CORE_DEVICE_BUFFER_H_

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace allfold::device {

class Buffer {
 public:
  Buffer(int device, size_t size);
  // Of memory that a back end made, which a forked child does not have.
  Buffer(int device, size_t size, std::shared_ptr<void> memory);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  void* data() const { return data_; }
  size_t size() const { return size_; }

  void Write(size_t offset, const void* source, size_t size, uintptr_t stream);
  void Read(size_t offset, size_t size, uintptr_t stream, void* destination) const;

 private:
  bool IsLostToFork() const;
  void* At(size_t offset, size_t size) const;
  void Copy(void* destination, const void* source, size_t size, uintptr_t stream) const;

  int device_;
  size_t size_;
  void* data_ = nullptr;
  std::unique_ptr<std::shared_ptr<void>> adopted_;  // A forked child abandons it.
  pid_t adopter_ = 0;
};

}  // namespace allfold::device

#endif  // ALLFOLD_CORE_DEVICE_BUFFER_H_
