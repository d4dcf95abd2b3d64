#include "kernels/cuda/plan.h"

#include <algorithm>

#include "kernels/cuda/span.h"

namespace allfold::gpu {
namespace {

constexpr uint64_t kMinLaneBytes = uint64_t{64} << 10;
constexpr uint64_t kMaxUsedBytes = uint64_t{1} << 30;  // Offsets in a workspace have 32 bits.
constexpr uint64_t kMaxLocalBlocks = 4096;

// A block's path to memory is narrow, so even a small message is spread over several.
constexpr uint64_t kMinPiece = 64;

uint64_t RoundDown(uint64_t value, uint64_t unit) { return value / unit * unit; }
uint64_t RoundUp(uint64_t value, uint64_t unit) { return DivideUp(value, unit) * unit; }

bool IsWholeSum(const Args& args) {
  uint64_t bits = args.bytes | args.row_bytes;
  for (const char* buffer : std::initializer_list<const char*>{
           args.input, args.output, args.residual, args.weight, args.residual_output}) {
    bits |= reinterpret_cast<uintptr_t>(buffer);
  }
  return args.op == ReduceOp::kSum && bits % sizeof(Vec) == 0;
}

// As select.h chooses.
bool HasFastCase(const Variant& variant) {
  const bool fast_kernel = variant.kernel != Kernel::kReduceScatter &&
                           variant.kernel != Kernel::kCopy && variant.kernel != Kernel::kAddRmsNorm;
  const bool fast_type = IsFloat(variant.dtype) && variant.dtype != DType::kFloat64;
  const bool fast_world = variant.world == 2 || variant.world == 4 || variant.world == 8;
  return variant.whole_sum && fast_kernel && fast_type && fast_world;
}

// Spreads a message of `shards` shards evenly over the fewest rounds. Returns the blocks.
uint32_t Spread(Args& args, uint64_t shards, uint64_t max_piece) {
  const uint64_t shard = std::max<uint64_t>(DivideUp(VectorsIn(args.bytes), shards), 1);
  const uint64_t lanes = args.layout.lanes;
  args.rounds = DivideUp(shard, lanes * max_piece);
  const uint64_t even = RoundUp(DivideUp(shard, lanes * args.rounds), kWarpSize);
  args.piece = std::min(std::max(even, std::min(kMinPiece, RoundUp(shard, kWarpSize))), max_piece);
  return std::min(lanes, DivideUp(shard, args.piece));
}

}  // namespace

Layout MakeLayout(uint64_t workspace_bytes, int world, int max_lanes) {
  const uint64_t lanes =
      std::clamp<uint64_t>(workspace_bytes / kMinLaneBytes, 1, std::clamp(max_lanes, 1, kMaxLanes));
  const uint64_t lane_bytes =
      RoundDown(std::min(workspace_bytes, kMaxUsedBytes) / lanes, sizeof(LaneControl));
  const uint64_t slots = uint64_t{2} * world;
  // Half of a lane is mailbox. Two-shot halves a slot, so a slot is an even number of warps' worth.
  const uint64_t slot_vectors = RoundDown(lane_bytes / 2 / slots / sizeof(Vec), 2 * kWarpSize);
  const uint64_t escapes = kMailboxOffset + slots * slot_vectors * sizeof(Vec);
  const uint64_t staging = RoundUp(escapes + slots * slot_vectors, kWarpSize * sizeof(Vec));
  const uint64_t stage_vectors =
      RoundDown((lane_bytes - staging) / 2 / world / sizeof(Vec), kWarpSize);
  return {.lanes = static_cast<uint32_t>(lanes),
          .lane_bytes = static_cast<uint32_t>(lane_bytes),
          .slot_vectors = static_cast<uint32_t>(slot_vectors),
          .stage_vectors = static_cast<uint32_t>(stage_vectors),
          .escapes_offset = static_cast<uint32_t>(escapes),
          .staging_offset = static_cast<uint32_t>(staging)};
}

bool FitsOneShotRmsNorm(const Args& args) {
  const uint64_t rows_per_lane = DivideUp(args.bytes / args.row_bytes, args.layout.lanes);
  return rows_per_lane * RoundUp(VectorsIn(args.row_bytes), kWarpSize) <= args.layout.slot_vectors;
}

uint64_t Capacity(Kernel kernel, const Layout& layout, int world) {
  const uint64_t one_shot = uint64_t{layout.lanes} * layout.slot_vectors * sizeof(Vec);
  if (kernel == Kernel::kOneShot) return one_shot;
  return kernel == Kernel::kTwoShot ? one_shot / 2 * world : UINT64_MAX;
}

Plan MakePlan(Kernel kernel, Args& args) {
  const Layout& layout = args.layout;
  uint32_t blocks = 0;
  switch (kernel) {
    case Kernel::kTwoShot:
      blocks = Spread(args, args.world, layout.slot_vectors / 2);
      break;
    case Kernel::kChunked:
      blocks = Spread(args, args.world, layout.stage_vectors);
      break;
    case Kernel::kOneShotRmsNorm:
      args.piece = VectorsIn(args.row_bytes);
      args.rounds = args.bytes / args.row_bytes;
      blocks = std::min(args.rounds, layout.lanes);
      break;
    case Kernel::kAddRmsNorm:
      args.piece = VectorsIn(args.row_bytes);
      blocks = std::min(args.bytes / args.row_bytes, kMaxLocalBlocks);
      break;
    default:
      blocks = Spread(args, 1, layout.slot_vectors);
  }
  Variant variant = {kernel, args.dtype, args.world, IsWholeSum(args), false};
  variant.once = HasFastCase(variant) && args.piece <= kManyWorkers &&
                 (kernel != Kernel::kOneShotRmsNorm || args.rounds == blocks);
  const uint64_t workers =
      std::min<uint64_t>(RoundUp(args.piece, kWarpSize), variant.once ? kManyWorkers : kFewWorkers);
  return {variant, blocks, static_cast<uint32_t>(kWarpSize + workers)};
}

}  // namespace allfold::gpu
