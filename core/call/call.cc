#include "core/call/call.h"

#include <string>

namespace allfold {
namespace {

// Signature::kind, from the lowest bit: collective 4, dtype 4, op 4, then the root or the columns.
constexpr int kDetailShift = 12;
constexpr uint64_t kDetailMask = (uint64_t{1} << 44) - 1;

}  // namespace

std::string Describe(const Signature& signature) {
  const uint64_t collective = signature.kind & 15;
  const DTypeRow* const dtype = FindDType(signature.kind >> 4 & 15);
  const uint64_t op = signature.kind >> 8 & 15;
  if (collective >= kCollectives.size() || dtype == nullptr || op >= kReduceOpCount) {
    return "unknown()";
  }
  const Traits& traits = kCollectives[collective];
  const std::string detail = std::to_string(signature.kind >> kDetailShift);
  std::string text = std::string(traits.name) + "(";
  if (traits.input != Length::kNone) text += std::to_string(signature.count) + " x " + dtype->name;
  if (traits.reduces && traits.epilogue == Epilogue::kNone)
    text.append(", ").append(kReduceOpNames[op]);
  if (traits.from_root) text += ", root " + detail;
  if (traits.has_rows) text += ", rows of " + detail;
  return text + ")";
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
