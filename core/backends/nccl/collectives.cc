#include "core/backends/nccl/collectives.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/backends/nccl/kernels.h"
#include "core/backends/nccl/plan.h"
#include "core/device/runtime.h"
#include "kernels/cuda/local.h"

namespace allfold::nccl {
namespace {

// While all ranks' inputs together are this small, a second round trip costs more than the bytes.
constexpr uint64_t kMaxGatheredBytes = uint64_t{512} << 10;

// A call in place is safe throughout: a step writes only bytes that earlier steps have sent.
class Steps {
 public:
  Steps(Link& link, std::span<std::byte> scratch, const Call& call)
      : link_(link),
        shape_(call.shape),
        receives_(shape_.Receives(link.rank())),
        stream_(device::AsStream(call.stream)),
        input_(static_cast<const std::byte*>(call.input)),
        output_(static_cast<std::byte*>(call.output)),
        bytes_(PartBytes(shape_, link.size())),
        scratch_(scratch.data()),
        slot_(SlotBytes(scratch.size(), link.size())) {}

  void OrderedReduce() {
    const uint64_t capacity = slot_ * link_.size();
    for (uint64_t done = 0; done < bytes_; done += capacity) {
      const uint64_t chunk = std::min(capacity, bytes_ - done);
      if (chunk * link_.size() <= std::min(capacity, kMaxGatheredBytes)) {
        link_.AllGather(input_ + done, scratch_, chunk, stream_);
        if (receives_) Reduce(chunk, chunk, output_ + done);
      } else {
        ReduceByShards(input_ + done, chunk, receives_ ? output_ + done : nullptr);
      }
    }
  }

  void OrderedReduceScatter() {
    for (uint64_t done = 0; done < bytes_; done += slot_) {
      const uint64_t chunk = std::min(slot_, bytes_ - done);
      AllToAll(input_ + done, bytes_, chunk, scratch_, slot_);
      Reduce(slot_, chunk, output_ + done);
    }
  }

  // Each part goes from its sender straight to its place.
  void SendParts() {
    const Traits& traits = shape_.traits();
    link_.Exchange(
        [&](int peer) {
          Transfer transfer;
          if (shape_.Sends(link_.rank()) && shape_.Receives(peer)) {
            transfer.from = input_ + (traits.scatters ? peer * bytes_ : 0);
            transfer.send_bytes = bytes_;
          }
          if (receives_ && shape_.Sends(peer)) {
            transfer.to = output_ + (traits.from_root ? 0 : peer * bytes_);
            transfer.receive_bytes = bytes_;
          }
          return peer == link_.rank() && transfer.from == transfer.to ? Transfer{} : transfer;
        },
        stream_);
  }

  void Transpose() {
    const uint64_t row = RowBytes(shape_, link_.size());
    const uint64_t tile = std::max<uint64_t>(slot_ / row, 1) * row;
    for (uint64_t done = 0; done < bytes_; done += tile) {
      const uint64_t chunk = std::min(tile, bytes_ - done);
      std::byte* output = output_ + done * link_.size();
      if (chunk == row) {  // A single row, however long, can arrive where it belongs.
        AllToAll(input_ + done, bytes_, row, output, row);
        continue;
      }
      AllToAll(input_ + done, bytes_, chunk, scratch_, slot_);
      device::Check(
          LaunchJoinColumns(scratch_, slot_, link_.size(), chunk / row, row, output, stream_),
          "launching the transpose");
    }
  }

 private:
  void AllToAll(const std::byte* from, uint64_t from_stride, uint64_t bytes, std::byte* to,
                uint64_t to_stride) {
    link_.Exchange(
        [&](int peer) {
          return Transfer{from + peer * from_stride, bytes, to + peer * to_stride, bytes};
        },
        stream_);
  }

  void ReduceByShards(const std::byte* input, uint64_t bytes, std::byte* output) {
    const Shard own = ShardOf(bytes, link_.size(), link_.rank());
    link_.Exchange(
        [&](int peer) {
          const Shard theirs = ShardOf(bytes, link_.size(), peer);
          return Transfer{input + theirs.offset, theirs.bytes, scratch_ + peer * slot_, own.bytes};
        },
        stream_);
    std::byte* const reduced = receives_ ? output + own.offset : scratch_;
    if (own.bytes > 0) Reduce(slot_, own.bytes, reduced);
    if (link_.size() == 1) return;
    link_.Exchange(
        [&](int peer) {
          if (peer == link_.rank()) return Transfer{};
          Transfer transfer{reduced, shape_.Receives(peer) ? own.bytes : 0};
          if (!receives_) return transfer;
          const Shard theirs = ShardOf(bytes, link_.size(), peer);
          transfer.to = output + theirs.offset;
          transfer.receive_bytes = theirs.bytes;
          return transfer;
        },
        stream_);
  }

  void Reduce(uint64_t stride, uint64_t bytes, std::byte* output) {
    device::Check(
        gpu::LaunchReduceParts(scratch_, stride, link_.size(), bytes / SizeOf(shape_.dtype),
                               shape_.dtype, shape_.op, output, stream_),
        "launching the ordered reduction");
  }

  Link& link_;
  const Shape& shape_;
  bool receives_;
  cudaStream_t stream_;
  const std::byte* input_;
  std::byte* output_;
  uint64_t bytes_;  // Of a part.
  std::byte* scratch_;
  uint64_t slot_;
};

}  // namespace

void EnqueueComparison(Link& link, std::span<std::byte> scratch, const Call& call, Notes* notes) {
  if (call.messages.size() > scratch.size() / sizeof(Signature)) {
    throw Error(ErrorCode::kUnsupported, "a batch has more messages than the workspace can check");
  }
  cudaStream_t stream = device::AsStream(call.stream);
  auto* const places = reinterpret_cast<Signature*>(scratch.data());
  std::vector<Message> headers(call.messages.begin(), call.messages.end());
  for (size_t i = 0; i < headers.size(); ++i) {
    headers[i].data = reinterpret_cast<std::byte*>(places + i);
    headers[i].bytes = sizeof(Signature);
    if (!headers[i].outgoing) continue;
    device::Check(LaunchPutSignature(headers[i].signature, places + i, stream),
                  "checking a message");
  }
  link.Exchange(headers, stream);
  for (size_t i = 0; i < headers.size(); ++i) {
    if (headers[i].outgoing) continue;
    device::Check(LaunchCompare(places + i, headers[i].signature, headers[i].peer, notes, stream),
                  "checking a message");
  }
}

void Enqueue(Link& link, std::span<std::byte> scratch, TwoLevels* levels, const Call& call,
             Algorithm algorithm) {
  const Shape& shape = call.shape;
  const Traits& traits = shape.traits();
  const uint64_t bytes = InputBytes(shape, link.size());
  cudaStream_t stream = device::AsStream(call.stream);
  Steps steps(link, scratch, call);

  if (traits.by_messages) return;
  if (bytes == 0) return link.AllReduce(scratch.data(), scratch.data(), {.count = 1}, stream);
  if (algorithm == Algorithm::kTwoLevel) {
    levels->AllReduce(call);
  } else if (traits.reduces && algorithm == Algorithm::kOrdered) {
    traits.scatters ? steps.OrderedReduceScatter() : steps.OrderedReduce();
  } else if (traits.reduces && traits.to_root) {
    link.Reduce(call.input, call.output, shape, stream);
  } else if (traits.reduces) {
    traits.scatters ? link.ReduceScatter(call.input, call.output, shape, stream)
                    : link.AllReduce(call.input, call.output, shape, stream);
  } else if (traits.has_rows) {
    steps.Transpose();
  } else if (traits.scatters || traits.to_root) {
    steps.SendParts();
  } else if (traits.from_root) {
    link.Broadcast(link.rank() == shape.root ? call.input : call.output, call.output, bytes,
                   shape.root, stream);
  } else {
    link.AllGather(call.input, call.output, bytes, stream);
  }
  if (traits.epilogue != Epilogue::kRmsNorm) return;
  device::Check(gpu::LaunchAddRmsNorm(call.output, shape.count / shape.columns,
                                      static_cast<uint32_t>(shape.columns), shape.dtype, shape.norm,
                                      call.norm, stream),
                "launching the RMSNorm");
}

}  // namespace allfold::nccl
