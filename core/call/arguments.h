// The checks that need nothing but a call's arguments. Each throws kInvalidArgument.
#ifndef ALLFOLD_CORE_CALL_ARGUMENTS_H_
#define ALLFOLD_CORE_CALL_ARGUMENTS_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "core/call/call.h"

namespace allfold {

// Memory that a call reads or writes.
struct Extent {
  const char* name;  // Of the argument.
  const void* data;
  uint64_t size;
  bool written;
  unsigned may_replace = 0;      // Of one that is written: a bit for each index that it may equal.
  std::optional<DType> dtype{};  // If it is not the call's.

  uintptr_t begin() const { return reinterpret_cast<uintptr_t>(data); }
};

struct Extents {
  std::array<Extent, 7> items;
  size_t count;

  std::span<const Extent> view() const { return {items.data(), count}; }
};

void CheckRank(const char* name, int rank, int world_size);

// The shape of a call on rows.
Shape MatrixShape(Collective collective, DType dtype, uint64_t rows, uint64_t columns,
                  int world_size);

// Whether the fused norm's weight is float32 beside 16-bit rows. Any other must be of their type.
bool IsWideWeight(DType weight, DType rows);

void CheckShape(const Shape& shape, int world_size);

// That it is not null and does not wrap around the address space.
void CheckExtent(const Extent& extent);

// That, and that it is aligned to its elements.
void CheckBuffer(const Extent& extent, DType dtype);

// Checks the shape and the buffers, and returns the latter: none if the count is 0.
Extents CheckCall(const Call& call, int rank, int world_size);

}  // namespace allfold

#endif  // ALLFOLD_CORE_CALL_ARGUMENTS_H_
