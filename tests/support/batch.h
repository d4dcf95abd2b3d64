// Collectives and messages that run back to back on seeded data and are then checked bit for bit.
#ifndef ALLFOLD_TESTS_SUPPORT_BATCH_H_
#define ALLFOLD_TESTS_SUPPORT_BATCH_H_

#include <allfold.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tests/support/check.h"
#include "tests/support/letters.h"
#include "tests/support/rank.h"
#include "tests/support/reference.h"

namespace allfold::multirank {

using reference::Bytes;
using reference::Flavour;
using reference::Op;
using reference::Type;

inline constexpr allfold_collective kMessages = ALLFOLD_COLLECTIVE_SEND_RECEIVE;
inline constexpr int kCollectiveCount = kMessages + 1;

struct Call {
  allfold_dtype dtype() const { return static_cast<allfold_dtype>(type); }

  allfold_collective collective = ALLFOLD_COLLECTIVE_ALL_REDUCE;
  Type type = Type::kBfloat16;
  Op op = Op::kSum;
  uint64_t count = 2048;  // As in the C API, or rows * columns.
  uint64_t columns = 1;   // Or the hidden size.
  int root = 0;
  float epsilon = 1e-5F;
  uint64_t norm =
      0;  // The number of its NormOptions. Only 0 calls allfold_comm_all_reduce_rms_norm.

  // Of messages, and of the collectives with counts. The letters outlive the call; if there are
  // none, AllPairs makes them of `count` and `shares`.
  std::span<const Letter> letters{};
  uint64_t shares = 0;
  Form form = Form::kBatch;

  // kExact takes its place where NCCL reduces.
  Flavour flavour = Flavour::kOrdinary;
  // Inputs repeat after so many elements, which keeps the reference quick. With a prime, a wrong
  // address still gives wrong data.
  size_t period = 509;
  bool root_alone = false;  // The other ranks give -0, so that a float sum is the root's input.

  bool in_place = false;
  bool residual_over_input = false;  // Of a norm that is not in place.
  bool misaligned = false;   // Each buffer of each rank starts at any multiple of an element.
  bool overwritten = false;  // The stream overwrites the buffers straight after the call.
  bool late_inputs = false;  // The kernel before lets the call start early, and writes them late.
};
using Calls = std::vector<Call>;

// The calls' buffers lie in one range of memory, at other offsets on each rank, with poison in the
// outputs and between them. The whole range is checked, so a stray write shows too.
class Batch {
 public:
  // The memory defaults to the rank's arena.
  Batch(Comm& comm, Calls calls, Memory* memory = nullptr);
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch();

  size_t size() const { return calls_.size(); }

  // Puts fresh inputs and poison on the first stream.
  void Load() { Load(comm_.Draw()); }
  void Load(uint64_t seed);

  // Makes one call, or all up to the first error.
  Outcome Issue(size_t index, int stream = 0) const;
  Outcome Issue(size_t index, const Stream& queue) const;
  Outcome Issue() const;
  // A call's messages, for a scenario that hands them over by itself.
  Mail MailOf(size_t index) const { return MailOf(calls_[index], slots_[index]); }

  // Waits for the first stream and, unless that returns an error, checks the results.
  Outcome Finish(Where where = Where::current());
  // Checks the results without the communicator.
  void Verify(Where where = Where::current());
  // Checks that the calls failed cleanly: every output is NaN.
  void VerifyNotANumber(Where where = Where::current());

  // Load, Issue and Finish.
  Outcome Try(Where where = Where::current());
  void Run(Where where = Where::current()) { Must(Try(where), where); }

  // Together.
  std::shared_ptr<Graph> Capture(CaptureMode mode = CaptureMode::kRelaxed) const;
  void Replay(const Graph& graph, Where where = Where::current());

  // What the latest check saw.
  Bytes Output(size_t index) const { return Read(slots_[index].output); }
  Bytes ResidualOutput(size_t index) const { return Read(slots_[index].residual_output); }
  Bytes Weight(size_t index) const { return Read(slots_[index].weight); }

 private:
  // Offsets are from the start of the range.
  struct Span {
    size_t offset = 0;
    size_t bytes = 0;
  };
  struct Slot {
    Span whole, input, output, residual, residual_output, weight, quantized, scales;
    Span saved;  // The output of a call that is overwritten.
    allfold_route route{};
    Letters letters;
  };

  Slot Place(const Call& call);
  void Prepare(const Call& call, const Slot& slot, uint64_t seed);
  Outcome Invoke(const Call& call, const Slot& slot, uintptr_t stream) const;
  Outcome InvokeNorm(const Call& call, const Slot& slot, uintptr_t stream) const;
  Mail MailOf(const Call& call, const Slot& slot) const;
  void Download() const;
  void Compare(Where where) const;
  std::string Describe(size_t index) const;
  uint8_t* Data(Span span) const { return memory_.data() + range_.offset + span.offset; }
  uint8_t* Mirror(Span span) const { return memory_.mirror() + range_.offset + span.offset; }
  Bytes Read(Span span) const { return {Mirror(span), Mirror(span) + span.bytes}; }

  Comm& comm_;
  int rank_;
  int world_size_;
  Memory& memory_;
  Calls calls_;
  std::vector<Slot> slots_;
  Span range_;  // Within the memory.
  Bytes expected_;
};

// Runs any number of calls, in batches that fit the arena. Where calls are slow, it runs an evenly
// spread `slow_limit` of them.
void RunCalls(Comm& comm, const Calls& calls, size_t slow_limit = SIZE_MAX,
              Where where = Where::current());

// A call of any type, operator and placement, of up to `max_bytes` and mostly much smaller.
Call RandomCall(Random& random, allfold_collective collective, int world_size, uint64_t max_bytes);

// Writes `count` elements, from element `first` of the endless repetition of `tile`.
void Repeat(const Bytes& tile, Type type, uint64_t first, uint64_t count, uint8_t* to);

}  // namespace allfold::multirank

#endif  // ALLFOLD_TESTS_SUPPORT_BATCH_H_
