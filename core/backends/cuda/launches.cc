#include "core/backends/cuda/launches.h"

#include "core/call/message.h"
#include "kernels/cuda/pipes.h"

namespace allfold::cuda {
namespace {

gpu::Kernel AllReduceKernel(const Shape& shape, Algorithm algorithm, gpu::Args& args) {
  if (algorithm == Algorithm::kOneShot) return gpu::Kernel::kOneShot;
  if (algorithm == Algorithm::kChunked) return gpu::Kernel::kChunked;
  args.push = MayGoDirect(shape, algorithm, args);
  return args.push ? gpu::Kernel::kChunked : gpu::Kernel::kTwoShot;
}

}  // namespace

bool MayGoDirect(const Shape& shape, Algorithm algorithm, const gpu::Args& args) {
  if (!shape.traits().reduces) return false;
  const uint64_t bytes = OutputBytes(shape, args.world);
  if (algorithm != Algorithm::kTwoShot) return algorithm == Algorithm::kChunked && bytes != 0;
  // A norm that is pushed saves a kernel, which with more than two ranks is worth twice the size.
  const bool saves_kernel = shape.traits().epilogue == Epilogue::kRmsNorm && args.world > 2;
  return (saves_kernel ? bytes / 2 : bytes) > args.layout.push_only_bytes &&
         bytes <= gpu::Capacity(gpu::Kernel::kTwoShot, args.layout, args.world);
}

gpu::Kernel Describe(const Call& call, Algorithm algorithm, gpu::Args& args) {
  const Shape& shape = call.shape;
  const Traits& traits = shape.traits();
  const Signature signature = Sign(shape);
  args.signature = {signature.kind, signature.size};
  args.input = static_cast<const char*>(call.input);
  args.output = static_cast<char*>(call.output);
  args.bytes = PartBytes(shape, args.world);
  args.row_bytes = traits.reduces && !traits.has_rows ? 0 : RowBytes(shape, args.world);
  args.input_stride = traits.scatters ? args.bytes : 0;
  args.dtype = shape.dtype;
  args.op = shape.op;
  args.eager = !call.captured;
  args.root = traits.from_root ? shape.root : -1;
  args.receiver = traits.to_root ? shape.root : -1;
  // A peer picks its kernel by the alignment of its own buffers, and would use it on these.
  if ((reinterpret_cast<uintptr_t>(call.input) | reinterpret_cast<uintptr_t>(call.output)) %
          sizeof(gpu::Vec) !=
      0) {
    args.input_region = args.output_region = {};
  }
  if (args.bytes == 0 || !traits.reduces) return gpu::Kernel::kCopy;
  if (traits.scatters || traits.to_root) return gpu::Kernel::kReduceScatter;
  if (traits.epilogue == Epilogue::kRmsNorm) {
    gpu::SetNorm(shape.norm, call.norm, args);
    if (!MayGoDirect(shape, algorithm, args)) {
      const gpu::Kernel fused = algorithm == Algorithm::kOneShot ? gpu::Kernel::kOneShotRmsNorm
                                                                 : gpu::Kernel::kTwoShotRmsNorm;
      if (gpu::FitsFusedNorm(fused, args)) return fused;
    }
  }
  return AllReduceKernel(shape, algorithm, args);
}

uint32_t DescribeBatch(const Call& call, gpu::BatchArgs& args) {
  args.eager = !call.captured;
  uint64_t chunks = 1;
  uint8_t count = 0;
  for (uint32_t link = 0; link < gpu::kMaxLinks; ++link) {
    args.starts[link] = count;
    for (const Message& message : call.messages) {
      const uint32_t distance = (message.peer - args.rank + args.world) % args.world;
      if (2 * distance + (message.outgoing ? 1 : 0) != link) continue;
      const bool poisoned = !message.outgoing && Is<kNanFilled>(message.dtype);
      args.parcels[count++] = {reinterpret_cast<char*>(message.data),
                               message.signature.kind | (poisoned ? gpu::Parcel::kNanFilled : 0),
                               message.signature.size};
      chunks =
          std::max(chunks, gpu::DivideUp(message.bytes, ChunkBytes(args.pipes, message.bytes)));
    }
  }
  args.starts[gpu::kMaxLinks] = count;
  return std::min<uint64_t>(chunks, args.pipes.lanes);
}

Error ErrorIn(gpu::Fault fault, const gpu::Status& status, const gpu::Args& args,
              std::chrono::nanoseconds timeout) {
  const auto peer = static_cast<int>(status.peer);
  switch (fault) {
    case gpu::Fault::kTimeout:
      return TimeoutError(args.rank, peer, timeout);
    case gpu::Fault::kChainedTimeout:
      return ChainedTimeoutError(args.rank, peer, timeout);
    case gpu::Fault::kDeparted:
      return DepartedError(args.rank, peer);
    case gpu::Fault::kWrongMessage: {
      const gpu::Vec sent = status.headers[peer].signature;
      return MessageMismatchError(peer, {sent.lo, sent.hi}, args.rank,
                                  {status.own_signature.lo, status.own_signature.hi});
    }
    case gpu::Fault::kMismatch:
    case gpu::Fault::kNone:
      break;
  }
  return MismatchError(args.rank, SignaturesIn(status, args));
}

std::vector<std::optional<Signature>> SignaturesIn(const gpu::Status& status,
                                                   const gpu::Args& args) {
  std::vector<std::optional<Signature>> calls(args.world);
  const uint64_t tag = uint64_t{status.ticket} << gpu::kTagShift;
  for (int rank = 0; rank < args.world; ++rank) {
    const gpu::Vec words = status.headers[rank].signature;
    const Signature call = {words.lo ^ tag, words.hi ^ tag};
    if ((call.kind | call.size) >> gpu::kTagShift == 0) calls[rank] = call;
  }
  calls[args.rank] = {status.own_signature.lo, status.own_signature.hi};
  return calls;
}

}  // namespace allfold::cuda
