#include "core/call/call.h"

#include <array>
#include <string>

namespace allfold {
namespace {

// Signature::kind, from the lowest bit: collective 4, dtype 4, op 4, then the root or the columns.
constexpr int kDetailShift = 12;
constexpr uint64_t kDetailMask = (uint64_t{1} << 44) - 1;

constexpr std::array kCollectives = {"all_reduce",         "all_gather",         "reduce_scatter",
                                     "broadcast",          "alltoall_transpose", "barrier",
                                     "all_reduce_rms_norm"};

template <size_t N>
std::string NameOf(const std::array<const char*, N>& names, uint64_t field) {
  return (field & 15) < N ? names[field & 15] : "unknown";
}

}  // namespace

std::string Describe(const Signature& signature) {
  const DTypeRow* const dtype = FindDType(signature.kind >> 4 & 15);
  const std::string name = NameOf(kCollectives, signature.kind);
  const std::string start = name + "(" + std::to_string(signature.count) + " x " +
                            (dtype != nullptr ? dtype->name : "unknown");
  const std::string detail = std::to_string(signature.kind >> kDetailShift);
  switch (static_cast<Collective>(signature.kind & 15)) {
    case Collective::kAllReduce:
    case Collective::kReduceScatter:
      return start + ", " + NameOf(kReduceOpNames, signature.kind >> 8) + ")";
    case Collective::kBroadcast:
      return start + ", root " + detail + ")";
    case Collective::kAllToAllTranspose:
    case Collective::kAllReduceRmsNorm:
      return start + ", rows of " + detail + ")";
    case Collective::kAllGather:
      return start + ")";
    default:
      return name + "()";
  }
}

const char* CollectiveName(Collective collective) {
  return kCollectives[static_cast<size_t>(collective)];
}

uint64_t InputBytes(const Shape& shape, int world_size) {
  const uint64_t parts = shape.collective == Collective::kReduceScatter ? world_size : 1;
  return parts * shape.count * SizeOf(shape.dtype);
}

uint64_t OutputBytes(const Shape& shape, int world_size) {
  const uint64_t parts = shape.collective == Collective::kAllGather ? world_size : 1;
  return parts * shape.count * SizeOf(shape.dtype);
}

Signature Sign(const Shape& shape) {
  const uint64_t detail = (shape.columns + shape.root) & kDetailMask;
  return {.kind = static_cast<uint64_t>(shape.collective) |
                  static_cast<uint64_t>(shape.dtype) << 4 | static_cast<uint64_t>(shape.op) << 8 |
                  detail << kDetailShift,
          .count = shape.count};
}

Error MismatchError(int rank, const Signature& own, int peer, const Signature& peers) {
  return {ErrorCode::kMismatch,
          "rank " + std::to_string(peer) + " called " + Describe(peers) + " while rank " +
              std::to_string(rank) + " called " + Describe(own) +
              "; every rank must make the same calls in the same order",
          peer};
}

}  // namespace allfold
