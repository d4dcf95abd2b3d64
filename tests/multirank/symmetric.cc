// Symmetric buffers: that calls on them go direct where the route can, and whatever may befall
// them.
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <fstream>
#include <iterator>

#include "tests/multirank/stall.h"
#include "tests/support/batch.h"
#include "tests/support/usage.h"

namespace allfold::multirank {
namespace {

constexpr Call kDirect{.count = 40'000};

// Memory for batches, in a buffer of the library's. Making and destroying it is together.
class Symmetric {
 public:
  explicit Symmetric(Comm& comm, size_t bytes = size_t{4} << 20)
      : rank_(comm.owner()), memory_(rank_.Allocate(bytes)) {
    rank_.Quietly([&] {
      buffer_ = client::Make<client::Buffer>(allfold_buffer_new_symmetric, comm.get(), bytes);
    });
    memory_->Redirect(allfold_buffer_get_data(buffer_.get()));
  }
  Symmetric(const Symmetric&) = delete;
  Symmetric& operator=(const Symmetric&) = delete;
  ~Symmetric() {
    rank_.Quietly([this] { Free(); });
  }

  Memory* memory() const { return memory_.get(); }
  allfold_buffer* buffer() const { return buffer_.get(); }
  void Free() { buffer_.reset(); }

 private:
  Rank& rank_;
  std::shared_ptr<Memory> memory_;
  client::Buffer buffer_;
};

Options Directly() { return {{"algorithm", "chunked"}, {"workspace_size", "1M"}}; }

// Runs or replays the batch. Only a route on which ranks reach each other's memory counts any.
void MustGoDirect(uint64_t calls, Comm& comm, Batch& batch, const Graph* graph = nullptr,
                  Where where = Where::current()) {
  const uint64_t before = comm.DirectCalls();
  graph == nullptr ? batch.Run(where) : batch.Replay(*graph, where);
  const uint64_t direct = comm.DirectCalls() - before;
  const allfold_backend backend =
      comm.RouteOf(kDirect.collective, kDirect.count, kDirect.dtype()).backend;
  const bool reaches = backend == ALLFOLD_BACKEND_HOST || backend == ALLFOLD_BACKEND_CUDA;
  if (!reaches || comm.owner().in_host_memory()) calls = 0;
  Require(direct == calls, Text(calls, " direct calls, not ", direct), where);
}

SCENARIO(Symmetric, AllReduceGoesDirectWithNoScope, .cpu = "t2 t3 p4", .cuda = "t2 t3 t8 p2 m4",
         .nccl = "p2") {
  Comm comm = rank.Join(Directly());
  const Symmetric buffer(comm, (8 + 2 * rank.index()) << 20);
  Batch batch(
      comm,
      {kDirect,
       {.count = 20'003, .flavour = Flavour::kCancelling, .in_place = true},
       {.count = 1 << 20, .overwritten = true},
       {.type = Type::kInt64, .op = Op::kAvg, .count = 9999, .late_inputs = true},
       {.collective = ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM, .count = 40'960, .columns = 1024}},
      buffer.memory());
  MustGoDirect(batch.size(), comm, batch);
  MustGoDirect(batch.size(), comm, batch, batch.Capture().get());

  for (const bool first : {true, false}) {
    Batch lopsided(comm, {kDirect, {}}, (rank.index() == 0) == first ? buffer.memory() : nullptr);
    MustGoDirect(0, comm, lopsided);
  }
}

SCENARIO(Symmetric, EveryCollectiveOnTheCpuReadsInPlace, .cpu = "t2 t3 p4") {
  Comm comm = rank.Join();
  const Symmetric buffer(comm, size_t{48} << 20);
  for (const allfold_collective collective :
       {ALLFOLD_COLLECTIVE_ALL_REDUCE, ALLFOLD_COLLECTIVE_ALL_GATHER, ALLFOLD_COLLECTIVE_GATHER,
        ALLFOLD_COLLECTIVE_REDUCE_SCATTER, ALLFOLD_COLLECTIVE_BROADCAST, ALLFOLD_COLLECTIVE_SCATTER,
        ALLFOLD_COLLECTIVE_ALLTOALL, ALLFOLD_COLLECTIVE_ALLTOALL_TRANSPOSE}) {
    const uint64_t columns = collective == ALLFOLD_COLLECTIVE_ALLTOALL_TRANSPOSE ? 1001 : 1;
    Call call = {.collective = collective, .count = 12'012, .columns = columns, .root = 1};
    Call other = call;
    other.in_place = other.misaligned = other.overwritten = true;
    {
      Batch batch(comm, {call, other}, buffer.memory());
      MustGoDirect(2, comm, batch);
    }
    {
      // A root's input is all that counts, where only the root sends.
      const bool from_root =
          collective == ALLFOLD_COLLECTIVE_BROADCAST || collective == ALLFOLD_COLLECTIVE_SCATTER;
      Batch batch(comm, {call}, rank.index() == 1 ? buffer.memory() : nullptr);
      MustGoDirect(from_root ? 1 : 0, comm, batch);
    }
    if (rank.size() > 2 || rank.is_slow() || rank.on_ucx()) continue;
    other.count *= 400;  // Each rank's part takes several steps.
    other.overwritten = false;
    Batch batch(comm, {other}, buffer.memory());
    MustGoDirect(1, comm, batch);
  }
}

SCENARIO(Symmetric, RandomCallsOnEitherKindOfMemory, .cpu = "t2 t3", .cuda = "t3") {
  Comm comm = rank.Join({{"one_shot_max_size", "8K"}, {"two_shot_max_size", "16K"}});
  const Symmetric buffer(comm, size_t{16} << 20);
  Random random(8);
  Random own(rank.index());
  for (int round = 0; round < (rank.is_slow() ? 8 : 40); ++round) {
    Calls calls(4);
    for (Call& call : calls) {
      const auto collective = static_cast<allfold_collective>(random.Below(kCollectiveCount));
      call = RandomCall(random, collective, rank.size(), 300'000);
    }
    Batch(comm, calls, own.OneIn(5) ? nullptr : buffer.memory()).Run();
  }
}

SCENARIO(Symmetric, OutlivesARestartAndTheCommunicator, .cpu = "t2 p2", .cuda = "t2 p2",
         .nccl = "p2") {
  Comm comm = rank.Join(Directly());
  const Symmetric buffer(comm);
  {
    Batch batch(comm, {kDirect}, buffer.memory());
    MustGoDirect(1, comm, batch);
    rank.Quietly([&] { Must(allfold_comm_shutdown(comm.get())); });
    batch.Verify();
    allfold_buffer* refused = nullptr;
    MustFail(allfold_buffer_new_symmetric(comm.get(), 8, &refused),
             ALLFOLD_ERROR_CODE_INVALID_STATE, "shut down");
    rank.Quietly([&] { Must(allfold_comm_restart(comm.get())); });
    MustGoDirect(1, comm, batch);
    rank.Quietly([&] { comm.Free(); });
    batch.Verify();
  }
  Comm other = rank.Join(Directly());
  Batch batch(other, {kDirect}, buffer.memory());
  MustGoDirect(0, other, batch);
}

SCENARIO(Symmetric, RanksFreeInAnyOrderAndMixTheirBuffers, .cpu = "t3 p2", .cuda = "t3 p2") {
  Comm comm = rank.Join(Directly());
  std::deque<Symmetric> buffers;
  for (int i = 0; i < rank.size(); ++i) buffers.emplace_back(comm);
  rank.Quietly([&] {
    for (int i = 0; i < rank.size(); ++i) {
      if (i != rank.index()) buffers[i].Free();
    }
  });
  Batch batch(comm, {kDirect}, buffers[rank.index()].memory());
  MustGoDirect(1, comm, batch);
  // It may get the addresses of one that was freed.
  const Symmetric later(comm);
  Batch later_batch(comm, {kDirect}, later.memory());
  MustGoDirect(1, comm, later_batch);
  MustGoDirect(1, comm, batch);
}

SCENARIO(Symmetric, ALackOfMemoryIsEveryRanksErrorAndNoFailure, .cpu = "t3", .cuda = "t2") {
  Comm comm = rank.Join(Directly());
  rank.Quietly([&] {
    allfold_buffer* buffer = nullptr;
    for (const size_t size : {size_t{1} << 44, SIZE_MAX}) {
      if (rank.on_ucx() && size != SIZE_MAX) continue;  // malloc may promise that much.
      MustBlame(allfold_buffer_new_symmetric(comm.get(), rank.is_last() ? size : 4096, &buffer),
                ALLFOLD_ERROR_CODE_OUT_OF_MEMORY, rank.size() - 1);
    }
    Require(buffer == nullptr, "no buffer");
    MustFail(allfold_buffer_new_symmetric(comm.get(), 8, nullptr),
             ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, "buffer");
    Must(allfold_buffer_new_symmetric(comm.get(), rank.index(), &buffer));
    Require(allfold_buffer_get_size(buffer) == static_cast<size_t>(rank.index()), "its own size");
    allfold_buffer_free(buffer);
  });
  const Symmetric buffer(comm);
  Batch batch(comm, {kDirect}, buffer.memory());
  MustGoDirect(1, comm, batch);
}

SCENARIO(Symmetric, AllocatingDoesNotWaitForAMessageThatIsSentLater, .cuda = "p2") {
  Comm comm = rank.Join();
  Symmetric(comm).Free();
  const std::array<Letter, 1> letters = {{{.from = 1, .to = 0, .count = 100}}};
  Batch batch(comm, {{.collective = kMessages, .letters = letters}});
  batch.Load();
  if (rank.index() == 0) Must(batch.Issue());
  const auto buffer = client::Make<client::Buffer>(allfold_buffer_new_symmetric, comm.get(), 0);
  if (rank.index() == 1) Must(batch.Issue());
  Must(batch.Finish());
}

SCENARIO(Leaks, FreedSymmetricBuffersGoBack, .cpu = "p2", .cuda = "p2") {
  Comm comm = rank.Join(Directly());
  Usage before;
  for (int round = -3; round < 30; ++round) {
    if (round == 0) rank.Quietly([&] { before = Usage::Measure(rank.on_gpu()); });
    client::Make<client::Buffer>(allfold_buffer_new_symmetric, comm.get(), size_t{8} << 20);
  }
  rank.Quietly([&] { RequireFlat(before); });
}

SCENARIO(Process, AForkedChildCanOnlyFreeASymmetricBuffer, .cpu = "p2", .cuda = "p2") {
  if (rank.on_ucx()) return;  // It is an ordinary one.
  Comm comm = rank.Join(Directly());
  Symmetric buffer(comm);
  Batch batch(comm, {kDirect}, buffer.memory());
  batch.Run();
  if (const pid_t child = fork(); child != 0) {
    int status = -1;
    Require(waitpid(child, &status, 0) == child && status == 0, Text("a status of 0: ", status));
  } else {
    char byte = 0;
    MustFail(allfold_buffer_read(buffer.buffer(), 0, 1, 0, &byte), ALLFOLD_ERROR_CODE_INVALID_STATE,
             "forked");
    std::ifstream file("/proc/self/maps");
    const std::string maps(std::istreambuf_iterator<char>(file), {});
    Require(maps.find("memfd:allfold") == std::string::npos, "none of the ranks' memory");
    buffer.Free();
    std::_Exit(0);
  }
  batch.Verify();
  MustGoDirect(1, comm, batch);
}

SCENARIO(Failure, SymmetricBuffersOutliveADeadPeer, .cpu = "p3", .cuda = "p3") {
  Stall stall(rank, {}, false, Directly());
  const Symmetric buffer(stall.comm());
  {
    Batch batch(stall.comm(), {kDirect}, buffer.memory());
    MustGoDirect(1, stall.comm(), batch);
    batch.Load();
    if (rank.is_last()) {
      rank.Barrier();
      rank.Go();
      std::raise(SIGKILL);
    }
    MustBlame(stall.Block(batch), ALLFOLD_ERROR_CODE_PEER_LOST, rank.size() - 1);
    rank.stream().Drain();
    batch.VerifyNotANumber();
  }
  allfold_comm* handle = nullptr;
  Must(allfold_comm_new_from_survivors(stall.comm().get(), nullptr, &handle));
  Comm successor = rank.Adopt(handle);
  rank.Quietly([&] { stall.comm().Free(); });
  Batch old_batch(successor, {kDirect}, buffer.memory());
  MustGoDirect(0, successor, old_batch);
  const Symmetric fresh(successor);
  Batch fresh_batch(successor, {kDirect}, fresh.memory());
  MustGoDirect(1, successor, fresh_batch);
}

}  // namespace
}  // namespace allfold::multirank
