// Capture scopes and registered buffers. They only ever add speed, so each scenario checks both
// the results and how many calls went direct. On the CPU none do.
#include <deque>
#include <optional>

#include "tests/support/batch.h"
#include "tests/support/usage.h"

namespace allfold::multirank {
namespace {

constexpr size_t kAllocation = size_t{4} << 20;
constexpr Call kLarge{.count = 20'000};

Comm JoinChunked(Rank& rank, Options options = {}) {
  options.insert(options.end(), {{"algorithm", "chunked"}, {"workspace_size", "1M"}});
  return rank.Join(options);
}

std::shared_ptr<Graph> CaptureInScope(Comm& comm, const Batch& batch,
                                      CaptureMode mode = CaptureMode::kRelaxed) {
  Must(allfold_comm_begin_capture_scope(comm.get()));
  auto graph = batch.Capture(mode);
  comm.owner().Quietly([&] { Must(allfold_comm_end_capture_scope(comm.get())); });
  return graph;
}

void Clear(Comm& comm) {
  comm.owner().Quietly([&] { Must(allfold_comm_clear_captures(comm.get())); });
}

// Replays the graph, or with none runs the batch eagerly.
void ExpectDirect(uint64_t calls, Comm& comm, Batch& batch, const Graph* graph = nullptr,
                  Where where = Where::current()) {
  const uint64_t before = comm.DirectCalls();
  if (graph == nullptr) {
    batch.Run(where);
  } else {
    batch.Replay(*graph, where);
  }
  const uint64_t direct = comm.DirectCalls() - before;
  if (!comm.owner().on_gpu() || comm.owner().on_nccl() || comm.owner().in_host_memory()) calls = 0;
  Require(direct == calls, Text(calls, " direct calls, not ", direct), where);
}

// A batch's buffers are in the middle of their allocation, at other offsets on each rank.
SCENARIO(Registration, ScopeMakesReplaysDirect, .cpu = "t2", .cuda = "t2 t3 t4 t8 p2 p4 m4") {
  Comm comm = JoinChunked(rank);
  Batch batch(comm, {kLarge,
                     {.count = 20'003, .in_place = true},
                     {.count = 1 << 20, .flavour = Flavour::kCancelling, .overwritten = true},
                     {.type = Type::kFloat32, .flavour = Flavour::kSpecial, .late_inputs = true},
                     {.type = Type::kInt8, .op = Op::kMin, .count = 5, .overwritten = true},
                     {.type = Type::kFloat64, .op = Op::kAvg, .count = 999, .in_place = true}});
  ExpectDirect(0, comm, batch, batch.Capture().get());
  const auto graph = CaptureInScope(comm, batch);
  ExpectDirect(batch.size(), comm, batch, graph.get());
  ExpectDirect(batch.size(), comm, batch, graph.get());
  Clear(comm);
  ExpectDirect(0, comm, batch, graph.get());
}

SCENARIO(Registration, OneMisalignedRankKeepsAllStaged, .cpu = "t2", .cuda = "t3 p2") {
  Comm comm = JoinChunked(rank);
  Batch batch(comm, {{.type = Type::kUint8, .count = 50'000, .misaligned = rank.is_last()}});
  ExpectDirect(0, comm, batch, CaptureInScope(comm, batch).get());
  Clear(comm);
}

SCENARIO(Registration, MemoryWithoutAHandleStaysStaged, .cpu = "t2", .cuda = "t2 p2") {
  Comm comm = JoinChunked(rank);
  for (const MemoryKind kind : {MemoryKind::kMapped, MemoryKind::kPooled}) {
    for (const bool everywhere : {true, false}) {
      const auto memory =
          rank.Allocate(kAllocation, everywhere || rank.is_last() ? kind : MemoryKind::kPlain);
      Batch batch(comm, {kLarge}, memory.get());
      ExpectDirect(0, comm, batch, CaptureInScope(comm, batch).get());
      Clear(comm);
      Must(allfold_comm_register_buffer(comm.get(), memory->data(), memory->size()));
      ExpectDirect(0, comm, batch);
      Must(allfold_comm_unregister_buffer(comm.get(), memory->data()));
    }
  }
}

// Memory for batches in an expandable segment. Making and destroying it is together.
class Expandable {
 public:
  static constexpr size_t kPages = 6;
  // The input has pages 0 and 1 to itself, and shares 2 with the output, which goes on to page 4.
  static constexpr Call kAcrossPages{.count = (9 << 18) + 3};

  explicit Expandable(Rank& rank)
      : rank_(rank), memory_(rank.Allocate(kPages * ExpandableSegment::kPageBytes)) {
    rank.Quietly([&] { segment_.emplace(rank.device(), kPages); });
    memory_->Redirect(segment_->data());
  }
  Expandable(const Expandable&) = delete;
  Expandable& operator=(const Expandable&) = delete;
  ~Expandable() {
    rank_.Quietly([this] { segment_.reset(); });
  }

  Memory* memory() const { return memory_.get(); }

  // Together.
  void ReplaceOnLastRank(size_t page) {
    rank_.Quietly([&] {
      if (rank_.is_last()) segment_->Replace(page);
    });
  }
  void SwapOnLastRank(size_t page, size_t other) {
    rank_.Quietly([&] {
      if (rank_.is_last()) segment_->Swap(page, other);
    });
  }
  void SetRegistered(const Comm& comm, bool registered) const {
    rank_.Quietly([&] {
      Must(registered ? allfold_comm_register_buffer(comm.get(), memory_->data(), memory_->size())
                      : allfold_comm_unregister_buffer(comm.get(), memory_->data()));
    });
  }

 private:
  Rank& rank_;
  std::shared_ptr<Memory> memory_;
  std::optional<ExpandableSegment> segment_;
};

SCENARIO(Registration, VirtualMemoryAcrossPages, .cuda = "t2 t3 t8 p2 m4") {
  Comm comm = JoinChunked(rank);
  const Expandable segment(rank);
  const auto plain = rank.Allocate(segment.memory()->size());
  for (const bool everywhere : {true, false}) {
    Batch batch(comm, {kLarge, Expandable::kAcrossPages, {.count = 1 << 20, .in_place = true}},
                everywhere || rank.is_last() ? segment.memory() : plain.get());
    const auto graph = CaptureInScope(comm, batch);
    ExpectDirect(3, comm, batch, graph.get());
    ExpectDirect(3, comm, batch, graph.get());
    Clear(comm);
    ExpectDirect(0, comm, batch, graph.get());

    segment.SetRegistered(comm, true);
    ExpectDirect(everywhere ? 3 : 0, comm, batch);
    ExpectDirect(everywhere ? 3 : 0, comm, batch, batch.Capture().get());
    segment.SetRegistered(comm, false);
    ExpectDirect(0, comm, batch);
  }
}

// As engines do that give memory back while they sleep, and keep their graphs.
SCENARIO(Registration, RemappedPagesMakeReplaysStaged, .cuda = "t3 p2") {
  Comm comm = JoinChunked(rank);
  Expandable segment(rank);
  for (const bool in_place : {false, true}) {
    Call call = Expandable::kAcrossPages;
    call.in_place = in_place;
    Batch batch(comm, {call}, segment.memory());
    for (size_t page = 0; page < Expandable::kPages; ++page) {
      const auto graph = CaptureInScope(comm, batch);  // With no clear since the last.
      ExpectDirect(1, comm, batch, graph.get());
      segment.ReplaceOnLastRank(page);
      const uint64_t untouched = page > (in_place ? 2 : 4) ? 1 : 0;
      ExpectDirect(untouched, comm, batch, graph.get());
      ExpectDirect(untouched, comm, batch);
    }
    Clear(comm);
  }
}

// Both pages hold nothing but the output's poison, so their contents do not tell them apart.
SCENARIO(Registration, SwappedPagesAreStagedUntilTheyAreBack, .cuda = "t2") {
  Comm comm = JoinChunked(rank);
  Expandable segment(rank);
  Batch batch(comm, {Expandable::kAcrossPages}, segment.memory());
  const auto graph = CaptureInScope(comm, batch);
  ExpectDirect(1, comm, batch, graph.get());
  segment.SwapOnLastRank(3, 4);
  ExpectDirect(0, comm, batch, graph.get());
  segment.SwapOnLastRank(3, 4);
  CaptureInScope(comm, batch);
  ExpectDirect(1, comm, batch, graph.get());
}

SCENARIO(Registration, RemappedPagesMakeEagerCallsStaged, .cuda = "t2 p2") {
  Comm comm = JoinChunked(rank);
  Expandable segment(rank);
  Batch batch(comm, {kLarge, Expandable::kAcrossPages}, segment.memory());
  segment.SetRegistered(comm, true);
  ExpectDirect(2, comm, batch);
  segment.ReplaceOnLastRank(3);
  ExpectDirect(1, comm, batch);
  segment.SetRegistered(comm, true);
  ExpectDirect(2, comm, batch);
  segment.SetRegistered(comm, false);
  ExpectDirect(2, comm, batch);
  segment.SetRegistered(comm, false);
  ExpectDirect(0, comm, batch);
}

SCENARIO(Registration, TheLogSaysWhyMemoryStaysStaged, .cuda = "t2") {
  static thread_local std::string lines;  // Of the calls that this rank's own thread makes.
  const Config config = rank.Configure();
  Must(allfold_config_set_log_callback(
      config.get(), [](void*, allfold_log_level, const char* line) { lines += line; }, nullptr));
  Comm comm;
  Must(rank.TryJoin(config, comm));
  for (const MemoryKind kind : {MemoryKind::kMapped, MemoryKind::kPooled}) {
    const auto memory = rank.Allocate(kAllocation, kind);
    lines.clear();
    Must(allfold_comm_register_buffer(comm.get(), memory->data(), memory->size()));
    Require(lines.find("stays staged: ") != std::string::npos, "a reason, not: " + lines);
    Must(allfold_comm_unregister_buffer(comm.get(), memory->data()));
  }
}

SCENARIO(Leaks, RegisteredPagesThatAreReplacedGoBack, .cuda = "p2") {
  Comm comm = JoinChunked(rank);
  Expandable segment(rank);
  Batch batch(comm, {Expandable::kAcrossPages}, segment.memory());
  Usage before;
  for (int round = -2; round < 20; ++round) {
    if (round == 0) rank.Quietly([&] { before = Usage::Measure(true); });
    segment.ReplaceOnLastRank(2);
    CaptureInScope(comm, batch);
  }
  rank.Quietly([&] { RequireFlat(before); });
}

SCENARIO(Registration, OldGraphsIgnoreReassignedSlots, .cpu = "t2", .cuda = "t2 p2") {
  Comm comm = JoinChunked(rank);
  const auto old_memory = rank.Allocate(kAllocation);
  const auto new_memory = rank.Allocate(kAllocation);
  Batch old_batch(comm, {kLarge}, old_memory.get());
  Batch new_batch(comm, {kLarge}, new_memory.get());
  const auto old_graph = CaptureInScope(comm, old_batch);
  ExpectDirect(1, comm, old_batch, old_graph.get());
  Clear(comm);
  const auto new_graph = CaptureInScope(comm, new_batch);
  ExpectDirect(1, comm, new_batch, new_graph.get());
  ExpectDirect(0, comm, old_batch, old_graph.get());
  new_batch.Verify();
  Clear(comm);
}

SCENARIO(Registration, AbandonedScopes, .cpu = "t2", .cuda = "t2 p2") {
  Comm comm = JoinChunked(rank);
  Batch batch(comm, {kLarge});
  MustFail(allfold_comm_end_capture_scope(comm.get()), ALLFOLD_ERROR_CODE_INVALID_STATE);
  allfold_comm_cancel_capture_scope(comm.get());

  Must(allfold_comm_begin_capture_scope(comm.get()));
  MustFail(allfold_comm_begin_capture_scope(comm.get()), ALLFOLD_ERROR_CODE_INVALID_STATE);
  rank.Quietly([&] { CaptureInVain(rank.stream(), [&] { Must(batch.Issue()); }); });
  allfold_comm_cancel_capture_scope(comm.get());
  ExpectDirect(0, comm, batch);

  // One rank meets an error before its call, and the other ends its scope as usual.
  Must(allfold_comm_begin_capture_scope(comm.get()));
  const auto lopsided = rank.Capture([&] {
    if (!rank.is_last()) Must(batch.Issue());
  });
  if (rank.is_last()) {
    allfold_comm_cancel_capture_scope(comm.get());
  } else {
    Must(allfold_comm_end_capture_scope(comm.get()));
  }
  rank.Barrier();
  ExpectDirect(0, comm, batch);

  ExpectDirect(1, comm, batch, CaptureInScope(comm, batch).get());
  Clear(comm);
}

SCENARIO(Registration, AFullTableLeavesTheRestStaged, .cpu = "t2", .cuda = "t2 p2") {
  Comm comm = JoinChunked(rank, {{"testing.max_regions", "2"}});
  std::vector<std::shared_ptr<Memory>> allocations;
  std::deque<Batch> batches;
  std::vector<std::shared_ptr<Graph>> graphs;
  for (int i = 0; i < 4; ++i) {
    allocations.push_back(rank.Allocate(kAllocation));
    batches.emplace_back(comm, Calls{kLarge}, allocations.back().get());
    graphs.push_back(CaptureInScope(comm, batches.back()));
  }
  for (int i = 0; i < 4; ++i) ExpectDirect(i < 2 ? 1 : 0, comm, batches[i], graphs[i].get());
  Clear(comm);
  ExpectDirect(1, comm, batches[3], CaptureInScope(comm, batches[3]).get());
  Clear(comm);
}

SCENARIO(Registration, BuffersForEagerCalls, .cpu = "t2", .cuda = "t2 t3 p2 m4") {
  Comm comm = JoinChunked(rank);
  const auto memory = rank.Allocate(kAllocation);
  const auto change = [&](bool add) {
    rank.Quietly([&] {
      Must(add ? allfold_comm_register_buffer(comm.get(), memory->data(), memory->size())
               : allfold_comm_unregister_buffer(comm.get(), memory->data()));
    });
  };
  Batch inside(comm, {kLarge, {.count = 700'000, .in_place = true}}, memory.get());
  Batch outside(comm, {kLarge});
  change(true);
  ExpectDirect(2, comm, inside);
  ExpectDirect(0, comm, outside);

  // Ranks disagree on whether their buffer is the registered one.
  Batch either(comm, {kLarge}, rank.is_last() ? memory.get() : nullptr);
  ExpectDirect(0, comm, either);

  // Scopes and buffers share an allocation, and each keeps it registered.
  const auto graph = CaptureInScope(comm, inside);
  Clear(comm);
  ExpectDirect(2, comm, inside);
  change(false);
  ExpectDirect(0, comm, inside);
  MustFail(allfold_comm_unregister_buffer(comm.get(), memory->data()),
           ALLFOLD_ERROR_CODE_INVALID_ARGUMENT);
}

// The communicator's first calls are the captured ones, so any set-up left for later would show.
SCENARIO(Registration, EveryCaptureMode, .cpu = "t2", .cuda = "p2", .nccl = "p2") {
  for (const char* deterministic : {"false", "true"}) {
    Comm comm = rank.Join({{"deterministic", deterministic},
                           {"two_shot_max_size", "64K"},
                           {"one_shot_max_size", "8K"}});
    Calls calls = {{.count = 8}, {.count = 20'000}, {.count = 200'000}};
    for (int collective = 1; collective <= ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM; ++collective) {
      calls.push_back({.collective = static_cast<allfold_collective>(collective), .columns = 64});
    }
    Batch batch(comm, calls);
    for (const CaptureMode mode :
         {CaptureMode::kGlobal, CaptureMode::kThreadLocal, CaptureMode::kRelaxed}) {
      batch.Replay(*CaptureInScope(comm, batch, mode));
    }
    Clear(comm);
  }
}

SCENARIO(Registration, ReplayAfterTheCommunicatorIsFreed, .cuda = "t2 p2") {
  Comm comm = rank.Join({{"one_shot_max_size", "8K"}, {"two_shot_max_size", "16K"}});
  Batch batch(comm, {{.count = 64}, {.count = 8000}, kLarge});
  const auto graph = CaptureInScope(comm, batch);
  ExpectDirect(1, comm, batch, graph.get());
  rank.Quietly([&] { comm.Free(); });
  // A successor may get the same addresses, and must not be disturbed.
  Comm successor = rank.Join();
  batch.Load(1);
  graph->Launch();
  batch.VerifyNotANumber();
  Batch(successor, {{}}).Run();
}

SCENARIO(Long, FiftyGraphsOf200Calls, .cpu = "t2", .cuda = "t4 p2") {
  Comm comm = rank.Join({{"one_shot_max_size", "256"}, {"two_shot_max_size", "1K"}});
  Random random(5);
  const auto random_calls = [&](size_t count) {
    Calls calls(count);
    for (Call& call : calls) call = RandomCall(random, ALLFOLD_COLLECTIVE_ALL_REDUCE, 1, 8000);
    return calls;
  };
  std::deque<Batch> batches;
  std::vector<std::shared_ptr<Graph>> graphs;
  std::vector<size_t> order;
  Must(allfold_comm_begin_capture_scope(comm.get()));
  for (size_t i = 0; i < 50; ++i) {
    graphs.push_back(batches.emplace_back(comm, random_calls(200)).Capture());
    for (int again = 0; again < (rank.is_slow() ? 1 : 2); ++again) {
      order.insert(order.begin() + static_cast<ptrdiff_t>(random.Below(order.size() + 1)), i);
    }
  }
  rank.Quietly([&] { Must(allfold_comm_end_capture_scope(comm.get())); });
  for (const size_t i : order) {
    batches[i].Replay(*graphs[i]);
    Batch(comm, random_calls(2)).Run();
  }
  Require(!rank.on_gpu() || rank.in_host_memory() || comm.DirectCalls() > 0, "some direct calls");
  Clear(comm);
}

SCENARIO(Long, ThousandRoundsOfCaptureAndClear, .cpu = "t2", .cuda = "p2") {
  Comm comm = JoinChunked(rank);
  const auto memory = rank.Allocate(kAllocation);
  Batch batch(comm, {kLarge}, memory.get());
  Usage before;
  for (int round = -10; round < 1000; ++round) {
    if (round == 0) rank.Quietly([&] { before = Usage::Measure(rank.on_gpu()); });
    const auto graph = CaptureInScope(comm, batch);
    if (round % 10 == 0) ExpectDirect(1, comm, batch, graph.get());
    Clear(comm);
  }
  rank.Quietly([&] { RequireFlat(before); });
}

}  // namespace
}  // namespace allfold::multirank
