#include "kernels/cuda/plan.h"

#include <algorithm>

#include "kernels/cuda/relay_plan.h"
#include "kernels/cuda/span.h"

namespace allfold::gpu {
namespace {

constexpr uint64_t kMinLaneBytes = uint64_t{64} << 10;
constexpr uint64_t kMaxUsedBytes = uint64_t{1} << 30;  // Offsets in a workspace have 32 bits.
constexpr uint64_t kMaxLocalBlocks = 4096;
constexpr uint64_t kResidentRowsPerLane = 4;  // About. Lanes measure a rank's share of its GPU.

// A block's path to memory is narrow, so even a small message is spread over several. This is
// the least that a block gets of each shard; of a message with one shard it gets twice as much.
constexpr uint64_t kMinPiece = 64;

// Between two calls a model streams its weights through the cache, and a small call is mostly
// latency. Its mailboxes take a few MiB of the cache at most.
constexpr uint64_t kMostKeptBytes = uint64_t{256} << 10;

uint64_t RoundDown(uint64_t value, uint64_t unit) { return value / unit * unit; }
uint64_t RoundUp(uint64_t value, uint64_t unit) { return DivideUp(value, unit) * unit; }

bool IsWholeSum(const Args& args) {
  uint64_t bits = args.bytes | args.row_bytes;
  for (const void* buffer : std::initializer_list<const void*>{
           args.input, args.output, args.norm.residual, args.norm.weight, args.norm.residual_output,
           args.norm.quantized_output}) {
    bits |= reinterpret_cast<uintptr_t>(buffer);
  }
  return args.op == ReduceOp::kSum && bits % sizeof(Vec) == 0;
}

// As select.h chooses.
bool HasFastCase(const Variant& variant) {
  const bool fast_kernel = variant.kernel != Kernel::kReduceScatter &&
                           variant.kernel != Kernel::kCopy && variant.kernel != Kernel::kSumRows;
  const bool fast_world = variant.kernel == Kernel::kAddRmsNorm || variant.world == 2 ||
                          variant.world == 4 || variant.world == 8;
  return variant.whole_sum && fast_kernel && Is<kActivation>(variant.dtype) && fast_world;
}

// Spreads a message of `shards` shards evenly over the fewest rounds.
Cut Spread(const Args& args, uint64_t shards, uint64_t max_piece, uint64_t lanes) {
  const uint64_t shard = std::max<uint64_t>(DivideUp(VectorsIn(args.bytes), shards), 1);
  const uint64_t rounds = DivideUp(shard, lanes * max_piece);
  const uint64_t even = std::max(DivideUp(shard, lanes * rounds),
                                 std::min(shards == 1 ? 2 * kMinPiece : kMinPiece, shard));
  const uint64_t piece = std::min(RoundUp(even, kWarpSize), max_piece);
  return {static_cast<uint32_t>(std::min(lanes, DivideUp(shard, piece))),
          static_cast<uint32_t>(piece), static_cast<uint32_t>(rounds)};
}

struct Tiling {
  uint64_t rows;
  uint64_t piece;
  uint64_t shard;
};

// Splits each row over as many blocks as there are to spare.
Tiling TileRows(Kernel kernel, const Args& args) {
  const Layout& layout = args.layout;
  const uint64_t vectors = VectorsIn(args.row_bytes);
  const uint64_t all_rows = args.bytes / args.row_bytes;
  const uint64_t most =
      std::min({layout.lanes / all_rows, vectors / kMinPiece, uint64_t{layout.max_cluster}});
  const uint64_t rows = DivideUp(all_rows, layout.lanes);
  const uint64_t piece = RoundUp(DivideUp(vectors, std::max<uint64_t>(most, 1)), kWarpSize);
  // Two vectors are a sector of the cache.
  return {rows, piece,
          kernel == Kernel::kTwoShotRmsNorm ? RoundUp(DivideUp(rows * piece, args.world), 2) : 0};
}

void SpreadRows(Kernel kernel, Args& args) {
  const auto [rows, piece, shard] = TileRows(kernel, args);
  const uint64_t parts = DivideUp(VectorsIn(args.row_bytes), piece);
  const uint64_t all_rows = args.bytes / args.row_bytes;
  args.row_cut = {static_cast<uint32_t>(rows), Divisor::Of(parts), Divisor::Of(piece),
                  shard != 0 ? Divisor::Of(shard) : Divisor{}};
  args.cut = {static_cast<uint32_t>(DivideUp(all_rows, rows) * parts),
              static_cast<uint32_t>(rows * piece), static_cast<uint32_t>(all_rows)};
}

Plan PlanNorm(Variant variant, const Args& args) {
  const bool one_shot = variant.kernel == Kernel::kOneShotRmsNorm;
  const uint32_t workers = NormWorkers(HasFastCase(variant), one_shot ? args.world : 1);
  variant.once = HasFastCase(variant) && variant.kernel != Kernel::kTwoShotRmsNorm &&
                 args.row_cut.rows == 1 && args.cut.piece <= workers;
  return {variant, args.cut.blocks, kWarpSize + std::min(args.cut.piece, workers),
          variant.kernel == Kernel::kSumRows ? 1 : args.row_cut.parts.value};
}

Plan PlanLocalNorm(const Variant& variant, Args& args) {
  const uint64_t rows = args.bytes / args.row_bytes;
  const auto piece = static_cast<uint32_t>(RoundUp(VectorsIn(args.row_bytes), kWarpSize));
  args.cut = {static_cast<uint32_t>(std::min(rows, kMaxLocalBlocks)), piece, 1};
  args.row_cut = {1, Divisor::Of(1), Divisor::Of(piece), {}};
  Plan plan = PlanNorm(variant, args);
  // With two vectors for each worker, more rows are resident at once.
  if (plan.variant.once && rows > kResidentRowsPerLane * args.layout.lanes) {
    plan.variant.once = false;
    plan.threads = kWarpSize + RoundUp(piece / 2, kWarpSize);
  }
  return plan;
}

}  // namespace

Layout MakeLayout(uint64_t workspace_bytes, int world, int max_lanes, int max_cluster) {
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
  return {
      .lanes = static_cast<uint32_t>(lanes),
      .lane_bytes = static_cast<uint32_t>(lane_bytes),
      .slot_vectors = static_cast<uint32_t>(slot_vectors),
      .stage_vectors = static_cast<uint32_t>(stage_vectors),
      .escapes_offset = static_cast<uint32_t>(escapes),
      .staging_offset = static_cast<uint32_t>(staging),
      .max_cluster = static_cast<uint32_t>(max_cluster),
  };
}

PipeLayout MakePipeLayout(const Layout& layout, uint64_t bytes, int world) {
  const uint32_t lanes = std::min<uint32_t>(layout.lanes, kMaxPipeLanes);
  const uint64_t lane_bytes =
      RoundDown(std::min(bytes, kMaxUsedBytes) / lanes, sizeof(PipeControl));
  const uint64_t slot_bytes = (lane_bytes - sizeof(PipeControl)) / world / kPipeSlots;
  return {.offset = layout.lanes * layout.lane_bytes,
          .lanes = lanes,
          .lane_bytes = static_cast<uint32_t>(lane_bytes),
          .slot_vectors = static_cast<uint32_t>(RoundDown(slot_bytes / sizeof(Vec), kWarpSize))};
}

bool FitsFusedNorm(Kernel kernel, const Args& args) {
  const auto [rows, piece, shard] = TileRows(kernel, args);
  return rows * piece <= uint64_t{kMaxTileWarps} * kWarpSize &&
         (shard != 0 ? 2 * shard : rows * piece) <= args.layout.slot_vectors;
}

void SetNorm(const NormForm& form, const NormOperands& operands, Args& args) {
  args.form = form;
  args.norm = operands;
  if (operands.residual_output == nullptr) args.norm.residual_output = args.output;
}

uint64_t Capacity(Kernel kernel, const Layout& layout, int world) {
  const uint64_t one_shot = uint64_t{layout.lanes} * layout.slot_vectors * sizeof(Vec);
  if (kernel == Kernel::kOneShot) return one_shot;
  return kernel == Kernel::kTwoShot ? one_shot / 2 * world : UINT64_MAX;
}

Plan MakePlan(Kernel kernel, Args& args) {
  const Layout& layout = args.layout;
  const bool kept = args.bytes <= kMostKeptBytes && layout.ranks_per_host_link == 0;
  args.cache_hint = kept ? CacheHint::kEvictLast : CacheHint::kNormal;
  Variant variant = {kernel, args.dtype, args.world, IsWholeSum(args), false};
  switch (kernel) {
    case Kernel::kTwoShot:
      args.cut = Spread(args, args.world, layout.slot_vectors / 2, layout.lanes);
      break;
    case Kernel::kChunked:
      // A push fits the mailboxes, so it has one round.
      args.cut = Spread(args, args.world,
                        args.push ? layout.slot_vectors / 2 : layout.stage_vectors, layout.lanes);
      break;
    case Kernel::kRelayAllReduce:
    case Kernel::kRelayReduceScatter:
    case Kernel::kRelayCopy:
      args.cut = SpreadRelay(kernel, args);
      break;
    case Kernel::kOneShotRmsNorm:
    case Kernel::kTwoShotRmsNorm:
      SpreadRows(kernel, args);
      return PlanNorm(variant, args);
    case Kernel::kSumRows:
      return PlanNorm(variant, args);
    case Kernel::kAddRmsNorm:
      return PlanLocalNorm(variant, args);
    case Kernel::kOneShot:
    case Kernel::kReduceScatter:
    case Kernel::kCopy:
      args.cut = Spread(args, 1, layout.slot_vectors, layout.lanes);
  }
  const bool roomy = kernel == Kernel::kTwoShot && args.world == kMaxRanks;
  variant.once = HasFastCase(variant) && kernel != Kernel::kChunked && !IsRelay(kernel) &&
                 args.cut.piece <= (roomy ? kRoomyWorkers : kManyWorkers);
  const uint64_t workers = std::min<uint64_t>(RoundUp(args.cut.piece, kWarpSize),
                                              variant.once ? kManyWorkers : kFewWorkers);
  return {variant, args.cut.blocks, static_cast<uint32_t>(kWarpSize + workers), 1};
}

}  // namespace allfold::gpu
