// The memory that the kernels work on.
//
// A rank's workspace is cut into lanes. Block b of a kernel uses lane b and talks only to block b
// of its peers, so the lanes are independent and nothing is ever counted across a grid. Each rank
// maps all the workspaces, at addresses that stay the same across a restart. Messages have lanes of
// their own after those, since they involve two ranks only.
#ifndef ALLFOLD_KERNELS_CUDA_LAYOUT_H_
#define ALLFOLD_KERNELS_CUDA_LAYOUT_H_

#include <cstddef>
#include <cstdint>

#include "kernels/norm.h"
#include "kernels/types.h"

namespace allfold::gpu {

inline constexpr int kMaxRanks = 8;
inline constexpr int kMaxLanes = 128;
inline constexpr int kMaxPipeLanes = 16;
inline constexpr int kWarpSize = 32;
inline constexpr int kMaxCluster = 8;
inline constexpr int kMaxRegions = 512;

// A block is one warp that speaks for the lane, and then workers that move the data. Two blocks
// must fit a multiprocessor, so a kernel that wants many registers has fewer workers.
inline constexpr uint32_t kManyWorkers = 512;
inline constexpr uint32_t kFewWorkers = 256;
// With one warp less a thread gets 64 registers, not 56, which two-shot needs at the most ranks.
inline constexpr uint32_t kRoomyWorkers = kManyWorkers - kWarpSize;

// The most warps' worth of vectors in a block of the fused norm, which is that of the longest row.
inline constexpr uint32_t kMaxTileWarps = kMaxHiddenSize * sizeof(float) / 16 / kWarpSize;

// The unit in which data moves. Only each half is atomic.
struct alignas(16) Vec {
  uint64_t lo;
  uint64_t hi;
};

// A new workspace has every bit set, which each protocol reads as "nothing has arrived".
inline constexpr uint64_t kEmpty = ~uint64_t{0};

// What a lane tells each peer when a call starts. Every word has the call's tag in its top byte.
inline constexpr int kTagShift = 56;
struct Header {
  Vec signature;
  Vec buffers;  // The sender's input and output in the receiver's address space, or zeros.
};

// The start of a lane. Arrays are indexed by the sender.
struct alignas(1024) LaneControl {
  Header headers[2][kMaxRanks];  // By the parity of the lane's call.
  uint64_t flags[kMaxRanks];     // The number of the sender's latest barrier.
  uint64_t stamps[kMaxRanks];    // For the data check at start-up.
};

// The rest of a lane, with W ranks:
//   mailbox  [2 parities][slot_vectors / 32][W senders][32] Vec
//   escapes  a byte for each of those
//   staging  [2 buffers][W ranks][stage_vectors] Vec
struct Layout {
  uint32_t lanes;
  uint32_t lane_bytes;
  uint32_t slot_vectors;
  uint32_t stage_vectors;
  uint32_t escapes_offset;
  uint32_t staging_offset;
  uint32_t max_cluster;  // The most blocks that every rank's GPU can launch as a cluster.
  uint32_t ranks_per_host_link = 0;  // The most that share a GPU; 0 if workspaces are on the GPUs.
  uint64_t push_only_bytes = UINT64_MAX;  // Above this, a two-shot call goes direct if it can.
};
inline constexpr uint32_t kMailboxOffset = sizeof(LaneControl);

// A lane for messages has a pipe from each rank, which is a ring of slots that hold a chunk each.
inline constexpr uint32_t kPipeSlots = 2;

// The start of such a lane. Its counts are of chunks, by peer, and start at kEmpty.
struct alignas(1024) PipeControl {
  uint64_t posted[kMaxRanks];  // These two are the peers' `sent` and `received`.
  uint64_t taken[kMaxRanks];
  uint64_t sent[kMaxRanks];
  uint64_t received[kMaxRanks];
  Vec signatures[kMaxRanks][kPipeSlots];  // Of the message that each slot holds a chunk of.
  // These two are used in the first lane only.
  uint64_t departed[kMaxRanks];  // kEmpty until that rank has freed its communicator.
  uint32_t long_waits;           // One less than the number that are going on for messages.
};
inline constexpr uint32_t kNoLongWait = ~uint32_t{0};

// The rest of that lane is [W senders][kPipeSlots][slot_vectors] Vec.
struct PipeLayout {
  uint32_t offset;  // Of the first lane.
  uint32_t lanes;
  uint32_t lane_bytes;
  uint32_t slot_vectors;
};

// A ticket counts a lane's calls in steps of two. Its lowest bit bars them from the workspace.
inline constexpr uint32_t kTicketClosed = 1;
inline constexpr uint32_t kTicketStep = 2;

struct alignas(32) LaneState {
  uint32_t ticket;               // The next call's.
  uint32_t left;                 // Counts in the same way the calls that have finished.
  uint32_t closed_at;            // What `ticket` was when the lane was closed.
  uint32_t barriers[kMaxRanks];  // The number of the next barrier, counted for each peer.
};

// An allocation of this rank that all peers have mapped.
struct Region {
  uint64_t key;                   // Names the allocation; 0 while the entry is not in use.
  uint64_t addresses[kMaxRanks];  // Its base, as each rank sees it.
};

// The part of State that the host reads back.
struct Progress {
  alignas(128) uint32_t failed;
  alignas(128) uint32_t eager_blocks;  // How many blocks of eager calls have finished.
  uint64_t direct_calls;
  uint32_t remap_checks;  // How many blocks are inside the kernel of remap_check.h.
  LaneState lanes[kMaxLanes + kMaxPipeLanes];
};

// All that changes from call to call, since a graph freezes a kernel's arguments. It is private
// device memory that outlives the workspace and every graph that refers to it.
struct State {
  Progress progress;
  Region regions[kMaxRegions];
  // In nanoseconds, for each peer: how long this rank has waited, and when that was last added to.
  uint64_t waited[kMaxRanks];
  uint64_t waited_until[kMaxRanks];
};

enum class Fault : uint8_t {
  kNone,
  kTimeout,
  kChainedTimeout,
  kMismatch,
  kWrongMessage,
  kDeparted
};

// A wait that outlasts the timeout blames the rank that it waits for. Of several, the first kind
// here knows best: a rank whose data is late may itself be waiting for one that has sent no header.
enum class Wait : uint8_t { kHeader, kData, kOwnCall };
inline constexpr int kWaitCount = 3;

// Mapped host memory, through which the host and the kernels tell each other of failure.
struct Status {
  uint32_t abort;  // Set by the host.
  // Kernels run on while their process is stopped, so the host has the last word on a timeout.
  // While it sets a Wait's bit here, such a wait only keeps setting its word of `overdue`.
  uint32_t deferred;
  uint32_t overdue[kWaitCount];
  uint32_t closed_replays;  // Set by a kernel that found its lane closed.
  uint32_t fault;           // The first Fault, written after the fields below.
  uint32_t peer;            // Of any fault but kMismatch.
  // Of a mismatch. The headers without this ticket's tag had not arrived. Of a wrong message, only
  // the peer's is set, with no tag.
  uint32_t ticket;
  Vec own_signature;
  Header headers[kMaxRanks];
  uint64_t waited[kMaxRanks];  // A copy of State's.
};

// A buffer as a place in a Region. It counts only while that entry has this key.
struct RegionRef {
  uint64_t key;
  uint64_t offset;
  uint32_t index;
};

// In each of `rounds`, each of `blocks` handles `piece` vectors of each shard of a message.
struct Cut {
  uint32_t blocks;
  uint32_t piece;
  uint32_t rounds;
};

// Divides by multiplying, which is exact while the dividend times the divisor is below 2^31.
struct Divisor {
  uint32_t value;
  uint32_t inverse;

  static constexpr Divisor Of(uint32_t value) { return {value, (uint32_t{1} << 31) / value + 1}; }
  constexpr uint32_t Divide(uint32_t dividend) const {
    return static_cast<uint32_t>(uint64_t{2 * dividend} * inverse >> 32);
  }
};

// How the fused norm's rows, which number Cut::rounds, are dealt to blocks. See row_tile.h.
struct RowCut {
  uint32_t rows;  // In a block.
  Divisor parts;  // How many blocks share a row.
  Divisor piece;  // The vectors of a row in a block, as whole warps.
  Divisor shard;  // Of two-shot, or else 0: the vectors of a block that each rank adds up.
};

// Kernels count time in ticks of 2^20 ns, about a millisecond, and wait for at most 13 days.
inline constexpr int kTickShift = 20;
inline constexpr uint32_t kMaxTimeoutTicks = uint32_t{1} << 30;

// What the L2 cache is to do with the lines that an access touches: the numbers of
// cuda::access_property's global and persisting. Making one in a kernel takes a dozen instructions.
enum class CacheHint : uint64_t { kNormal = 0x10f0000000000000, kEvictLast = 0x14f0000000000000 };

// The argument of every collective kernel.
struct Args {
  // The communicator.
  char* workspaces[kMaxRanks];  // This rank's, then the next rank's, and so on round.
  State* state;
  Status* status;
  uint32_t timeout_ticks;
  Layout layout;
  int32_t rank;
  int32_t world;

  // The call.
  Vec signature;
  const char* input;
  char* output;
  uint64_t bytes;  // Of the whole message, or of one rank's part of it where it has parts.
  CacheHint cache_hint = CacheHint::kNormal;  // For mailboxes, headers and the lane's state.
  Cut cut;
  DType dtype;
  ReduceOp op;
  bool eager;

  int32_t root;      // The only rank that sends, or -1.
  int32_t receiver;  // The only rank that receives, or -1.
  uint64_t
      input_stride;  // From the input for one peer to that for the next; 0 if all get the same.
  uint64_t row_bytes;

  NormOperands norm;  // Its residual_output is `output` where the caller gave none.
  NormForm form;
  RowCut row_cut;

  bool push;  // Whether a call that cannot go direct is pushed, and not staged.
  RegionRef input_region;
  RegionRef output_region;

  PipeLayout pipes;  // The communicator's. It comes last, as only long waits and messages read it.
};

// One message of a batch.
struct Parcel {
  static constexpr uint64_t kNanFilled = uint64_t{1} << 63;

  char* data;
  uint64_t kind;  // Its signature, which counts bytes, with that flag.
  uint64_t size;
};

// A link is a peer and a direction: twice the distance, and one more if it is outgoing.
inline constexpr uint32_t kMaxLinks = 2 * kMaxRanks;
inline constexpr int kMaxParcels = 128;

// The argument of the kernel for messages, which uses the communicator's part and `eager`.
struct BatchArgs : Args {
  uint8_t starts[kMaxLinks + 1];  // Of each link's parcels, which are in their order.
  Parcel parcels[kMaxParcels];
};
static_assert(sizeof(BatchArgs) <= 4096, "the limit on a kernel's arguments");

// What a block copies next on one link.
struct Chunk {
  char* data;
  Vec* slot;
  uint32_t bytes;
};

// Every rank's buffers in a direct call, as this rank sees them.
struct PeerBuffers {
  const char* inputs[kMaxRanks];  // By rank.
  char* outputs[kMaxRanks];       // By distance from this rank.
};

// A block's shared memory.
struct Shared {
  alignas(8) uint32_t ticket;
  uint32_t failed;
  volatile uint32_t unread;  // Keeps the loads that only warm a cache.
  PeerBuffers buffers;
  // A row's sum of squares, and its largest magnitude. See row_sum.h.
  uint64_t arrivals[2];  // Counts what the cluster's blocks send.
  float static_scale;
  union {
    alignas(16) float of_warps[2][kMaxTileWarps];
    Chunk chunks[kMaxLinks];
  };
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_LAYOUT_H_
