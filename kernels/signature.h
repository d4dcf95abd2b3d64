// What a call is, in two words of 56 bits that travel with it, and when two ranks' calls agree.
//
// A rank may leave a type or a shape unsaid, and then agrees with any. So agreement is not
// transitive: a rank that says neither can finish a call that two of its peers fail.
#ifndef ALLFOLD_KERNELS_SIGNATURE_H_
#define ALLFOLD_KERNELS_SIGNATURE_H_

#include <cstdint>

namespace allfold {

struct Signature {
  // `kind`, from the lowest bit: the root or the rows 21, the operator 4, the type 16, the
  // shape 15. The fused norm has its form above its rows' length, and in place of the operator.
  static constexpr int kOpShift = 21;
  static constexpr int kTypeShift = 25;
  static constexpr int kShapeShift = 41;
  // `size`: the count 48, the collective 8.
  static constexpr int kCollectiveShift = 48;

  static constexpr uint64_t kAnyType = 0xffff;
  static constexpr uint64_t kAnyShape = 0;

  uint64_t kind = 0;
  uint64_t size = 0;

  constexpr uint64_t type() const { return kind >> kTypeShift & 0xffff; }
  constexpr uint64_t shape() const { return kind >> kShapeShift; }

  bool operator==(const Signature&) const = default;

  constexpr bool AgreesWith(const Signature& other) const {
    if (size != other.size || (kind ^ other.kind) << (64 - kTypeShift) != 0) return false;
    if (type() != other.type()) return type() == kAnyType || other.type() == kAnyType;
    return shape() == other.shape() || shape() == kAnyShape || other.shape() == kAnyShape;
  }
};

}  // namespace allfold

#endif  // ALLFOLD_KERNELS_SIGNATURE_H_
