// One collective call, as the back ends see it.
#ifndef ALLFOLD_CORE_CALL_CALL_H_
#define ALLFOLD_CORE_CALL_CALL_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "core/call/collective.h"
#include "kernels/norm.h"
#include "kernels/signature.h"
#include "kernels/types.h"

namespace allfold {

// The numbers of these two are those of the C API.
enum class BackendKind : uint8_t { kHost, kCuda, kNccl, kUcx };
enum class Algorithm : uint8_t { kOneShot, kTwoShot, kChunked, kDelegated, kOrdered, kTwoLevel };

// What all ranks must agree on. A field that the collective does not have keeps its default.
struct Shape {
  Collective collective = Collective::kBarrier;
  DType dtype = DType::kUint8;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  uint64_t count = 0;        // As in the C API, or rows * columns. Below 2^48 bytes in all.
  uint64_t columns = 0;      // Or the hidden size.
  uint16_t opaque_type = 0;  // A digest of its name, if it has one. The dtype is then uint8.
  uint16_t dimensions = 0;   // A digest of the array's shape, if the caller gave one.
  NormForm norm{};

  const Traits& traits() const { return TraitsOf(collective); }
  // A rank that does not send has no input, and one that does not receive has no output.
  bool Sends(int rank) const { return !traits().from_root || rank == root; }
  bool Receives(int rank) const { return !traits().to_root || rank == root; }
};

// One end of a message. Its two ends' signatures must agree, and then their sizes do.
struct Message {
  std::byte* data;  // Only read, if it is outgoing.
  uint64_t bytes;
  DType dtype;
  int peer;
  bool outgoing;
  Signature signature;
};

// Arguments are checked before a back end sees them. A call with a count of 0 still runs, as a
// barrier with its own signature, so that it cannot pair up with a peer's next call.
struct Call {
  Shape shape;
  const void* input = nullptr;
  void* output = nullptr;
  NormOperands norm{};
  uintptr_t stream = 0;
  bool captured = false;                // Whether the stream is being captured into a graph.
  std::optional<uint64_t> stream_id{};  // Of an eager call on a GPU; see device::StreamId.
  // If there are any, the call is this batch on a GPU, and no collective.
  std::span<const Message> messages{};
};

inline uint64_t BytesOf(Length length, const Shape& shape, int world_size) {
  const uint64_t times = length == Length::kCountForEachRank ? world_size : 1;
  return times * shape.count * SizeOf(shape.dtype);
}
inline uint64_t InputBytes(const Shape& shape, int world_size) {
  return BytesOf(shape.traits().input, shape, world_size);
}
inline uint64_t OutputBytes(const Shape& shape, int world_size) {
  return BytesOf(shape.traits().output, shape, world_size);
}

// Calls action(data, bytes, dtype) for each buffer that the call writes on this rank.
template <typename Action>
void ForEachOutput(const Call& call, int world_size, Action action) {
  const Shape& shape = call.shape;
  for (void* output : {call.output, call.norm.residual_output}) {
    if (output != nullptr) action(output, OutputBytes(shape, world_size), shape.dtype);
  }
  if (shape.norm.quantization == Quantization::kNone) return;
  action(call.norm.quantized_output, shape.count, DType::kFloat8E4M3);
  if (shape.norm.quantization == Quantization::kFp8PerRow) {
    action(call.norm.scales, shape.count / shape.columns * sizeof(float), DType::kFloat32);
  }
}

// What one sender has for one rank, and each row of that.
inline uint64_t PartBytes(const Shape& shape, int world_size) {
  const uint64_t input = InputBytes(shape, world_size);
  return shape.traits().scatters ? input / world_size : input;
}
inline uint64_t RowBytes(const Shape& shape, int world_size) {
  return shape.traits().has_rows ? shape.columns * SizeOf(shape.dtype)
                                 : PartBytes(shape, world_size);
}

}  // namespace allfold

#endif  // ALLFOLD_CORE_CALL_CALL_H_
