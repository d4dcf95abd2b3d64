// Streams, memory and graphs that work alike on a GPU and on the CPU, so that one scenario serves
// both. On the CPU a stream does its work at once, and a graph repeats the code that it recorded.
#ifndef ALLFOLD_TESTS_SUPPORT_DEVICE_H_
#define ALLFOLD_TESTS_SUPPORT_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

struct CUstream_st;
struct CUgraphExec_st;

namespace allfold::multirank {

// Makes a CUDA device current. Does nothing for the CPU.
void UseDevice(int device);
int64_t GpuBytesInUse();

// All its work is kernels: a copy engine's queue can make one rank wait behind another.
class Stream {
 public:
  explicit Stream(int device);
  // Of a green context with so many multiprocessors, on which only clusters of two fit.
  Stream(int device, int multiprocessors);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  uintptr_t handle() const { return reinterpret_cast<uintptr_t>(stream_); }
  CUstream_st* cuda() const { return stream_; }  // Null on the CPU.

  void Copy(uint8_t* to, const uint8_t* from, size_t bytes) const;
  // Lets a dependent launch start at once, and copies only a while later.
  void CopyLate(uint8_t* to, const uint8_t* from, size_t bytes) const;
  void Fill(uint8_t* to, uint8_t value, size_t bytes) const;
  void Delay(int microseconds) const;
  void Drain() const;
  // Makes later work wait for what is on `other` now. In a capture, this forks or joins.
  void Follow(const Stream& other) const;

 private:
  CUstream_st* stream_ = nullptr;
  std::function<void()> free_context_;
};

// From cudaMalloc, cudaMallocAsync and cuMemMap. Only the first can be shared.
enum class MemoryKind : uint8_t { kPlain, kPooled, kMapped };

// One allocation, and a mirror of its start in host memory that kernels can reach.
class Memory {
 public:
  static constexpr size_t kMaxMirror = size_t{128} << 20;

  Memory(int device, const Stream& stream, size_t bytes, MemoryKind kind);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  uint8_t* data() const { return data_; }
  uint8_t* mirror() const { return mirror_; }
  size_t size() const { return size_; }

  // Makes data() other memory of the same device and size, which the caller keeps.
  void Redirect(void* data) { data_ = static_cast<uint8_t*>(data); }

  // Returns the offset of a mirrored range beyond all that are reserved.
  size_t Reserve(size_t bytes);
  void Release(size_t offset, size_t bytes);

 private:
  static size_t WholePages(size_t bytes);
  void AllocateOnCpu();

  size_t size_;
  uint8_t* data_ = nullptr;
  uint8_t* mirror_ = nullptr;
  std::function<void()> free_;
  std::vector<size_t> reserved_ends_;  // Ascending.
};

// As an expandable segment of PyTorch's: the start of a larger reservation, with a physical
// allocation for each page, which can be exported.
class ExpandableSegment {
 public:
  static constexpr size_t kPageBytes = size_t{2} << 20;

  ExpandableSegment(int device, size_t pages);
  ExpandableSegment(const ExpandableSegment&) = delete;
  ExpandableSegment& operator=(const ExpandableSegment&) = delete;
  ~ExpandableSegment();

  uint8_t* data() const { return data_; }
  // Puts a new allocation, with the same contents, at the page's addresses.
  void Replace(size_t page);
  // Maps each of the two allocations at the other's addresses.
  void Swap(size_t page, size_t other);

 private:
  void Create(size_t page);
  void Map(size_t page);
  void Release(size_t page);

  int device_;
  uint8_t* data_ = nullptr;
  std::vector<unsigned long long> handles_;
};

// The numbers are those of cudaStreamCaptureMode.
enum class CaptureMode : uint8_t { kGlobal, kThreadLocal, kRelaxed };

class Graph {
 public:
  // What `work` refers to must outlive the graph.
  Graph(const Stream& stream, std::function<void()> work, CaptureMode mode);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  void Launch() const { Launch(stream_); }
  void Launch(const Stream& stream) const;

 private:
  const Stream& stream_;
  std::function<void()> work_;
  CUgraphExec_st* executable_ = nullptr;
};

// In a capture of `outer`: adds a conditional node, always taken, whose body is `work` on `inner`.
void CaptureConditionally(const Stream& outer, const Stream& inner,
                          const std::function<void()>& work);

// In a capture: puts `work` between the allocation of memory for the graph and its release.
void WithGraphMemory(const Stream& stream, const std::function<void()>& work);

// Captures `work`, then spoils the capture as a caller's error would. Does nothing on the CPU.
void CaptureInVain(const Stream& stream, const std::function<void()>& work);

}  // namespace allfold::multirank

#endif  // ALLFOLD_TESTS_SUPPORT_DEVICE_H_
