// What may happen to a rank's process: forks, stops, interrupts, and long idleness.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <thread>

#include "tests/support/batch.h"

namespace allfold::multirank {
namespace {

SCENARIO(Process, AForkedChildCanOnlyFree, .cpu = "p2", .cuda = "p2", .nccl = "p2") {
  Comm comm = rank.Join();
  Batch batch(comm, {{}});
  batch.Run();
  if (const pid_t child = fork(); child != 0) {
    int status = -1;
    Require(waitpid(child, &status, 0) == child && status == 0,
            Text("the child to pass: ", status));
  } else {
    allfold_comm* const handle = comm.get();
    allfold_comm* made = nullptr;
    const int32_t member = 0;
    bool done = false;
    uint64_t calls = 0;
    allfold_comm_abort(handle, "by the child");
    allfold_comm_cancel_capture_scope(handle);
    for (const Outcome& outcome : std::initializer_list<Outcome>{
             batch.Issue(), allfold_comm_barrier(handle, 0), allfold_comm_check(handle),
             allfold_comm_wait(handle, 0, 0, &done), allfold_comm_shutdown(handle),
             allfold_comm_shutdown_groups(handle), allfold_comm_begin_capture_scope(handle),
             allfold_comm_register_buffer(handle, &calls, 1),
             allfold_comm_get_direct_calls(handle, &calls),
             allfold_comm_new_group(handle, &member, 1, nullptr, &made),
             allfold_comm_new_from_survivors(handle, nullptr, &made)}) {
      MustFail(outcome, ALLFOLD_ERROR_CODE_INVALID_STATE, "forked");
    }
    std::ifstream file("/proc/self/maps");
    const std::string maps(std::istreambuf_iterator<char>(file), {});
    Require(maps.find("memfd:allfold") == std::string::npos, "none of the ranks' memory");
    Require(comm.rank() == rank.index(), "the getters to work");
    comm.Free();
    std::_Exit(0);
  }
  batch.Run();
}

SCENARIO(Process, AStopOfTheWholeJobIsNoTimeout, .cpu = "p2", .cuda = "p2", .nccl = "p2") {
  const double timeout = rank.on_nccl() ? 5 : 2;
  Comm comm = rank.Join({{"timeout", Text(timeout)}});
  Batch batch(comm, {{}});
  batch.Run();
  batch.Load();
  Must(comm.Wait());
  const double resume = rank.Exchange(Now())[0] + timeout + 0.7;
  const auto stop = [&] {
    Sleep(0.2);
    rank.Wake(rank.index(), resume);
    kill(getpid(), SIGSTOP);
  };
  std::jthread stopper(stop);
  if (rank.is_last()) {
    stopper.join();
    Sleep(0.3);
  }
  Must(batch.Issue());
  Must(batch.Finish());
  Require(Now() > resume, "to have been stopped");
}

// Nobody calls the library, so its own thread must let the kernel give up.
SCENARIO(Failure, AStreamThatIsOnlySynchronisedStillTimesOut, .cuda = "p2") {
  Comm comm = rank.Join({{"timeout", "1s"}});
  Batch batch(comm, {{}});
  const auto graph = batch.Capture();
  batch.Load();
  if (rank.index() == 0) {
    graph->Launch();
    batch.VerifyNotANumber();
  }
  MustBlame(comm.AwaitFailure(), ALLFOLD_ERROR_CODE_TIMEOUT, 1);
}

SCENARIO(Failure, AnInterruptEndsACallThatIsQueued, .cpu = "t2", .cuda = "t2") {
  struct Interrupt {
    std::thread::id of = std::this_thread::get_id();
    std::atomic<bool> other_is_blocked = false;
  } interrupt;
  const Config config = rank.Configure();
  const auto callback = [](void* context) {
    auto& state = *static_cast<Interrupt*>(context);
    if (std::this_thread::get_id() == state.of) return state.other_is_blocked.load();
    state.other_is_blocked = true;
    return false;
  };
  Must(allfold_config_set_interrupt_callback(config.get(), callback, &interrupt));
  Comm comm;
  Must(rank.TryJoin(config, comm));
  rank.Barrier();
  if (rank.index() == 0) {
    const std::jthread other(
        [&] { MustBlame(allfold_comm_shutdown(comm.get()), ALLFOLD_ERROR_CODE_ABORTED, 0); });
    while (!interrupt.other_is_blocked) Sleep(0.001);
    MustFail(allfold_comm_barrier(comm.get(), rank.stream().handle()), ALLFOLD_ERROR_CODE_ABORTED,
             "interrupted");
  }
  MustBlame(comm.AwaitFailure(), ALLFOLD_ERROR_CODE_ABORTED, 0);
}

// Rank 1 is held up inside the call, so rank 0 waits for it in the group and not in the parent.
SCENARIO(Failure, AnAbortEndsTheShutdownOfGroups, .cpu = "t2") {
  Comm parent = rank.Join();
  Comm group = rank.Group(parent, {0, 1});
  std::jthread helper([&] {
    if (rank.index() == 0) {
      Sleep(0.3);
      allfold_comm_abort(parent.get(), "enough");
    } else {
      MustFail(allfold_comm_barrier(group.get(), 0), ALLFOLD_ERROR_CODE_ABORTED, "enough");
    }
  });
  Sleep(0.1);
  MustFail(allfold_comm_shutdown_groups(parent.get()), ALLFOLD_ERROR_CODE_ABORTED, "enough");
  allfold_comm_abort(group.get(), "enough");  // In case the parent failed before the call began.
}

SCENARIO(Failure, AReasonStaysPlainText, .cpu = "t2") {
  Comm comm = rank.Join();
  std::string reason = "%s\x1b[2J\nrank 9: caf\xe9 \xe2\x80\xae";
  for (int i = 0; i < 1000; ++i) reason += "\u20ac";
  if (rank.is_last()) allfold_comm_abort(comm.get(), reason.c_str());
  const Outcome outcome = comm.AwaitFailure();
  MustFail(outcome, ALLFOLD_ERROR_CODE_ABORTED,
           R"(: %s\x1b[2J\x0arank 9: caf\xe9 \xe2\x80\xae)"
           "\u20ac");
  Require(outcome.message.ends_with("\u20ac") && outcome.message.size() < 1100,
          "a cut between characters");
}

// CUDA's and NCCL's own threads wake too, so this counts only those that the library names.
SCENARIO(Process, AnIdleCommunicatorHardlyWakes, .cuda = "p2", .nccl = "p2") {
  Comm comm = rank.Join();
  Batch batch(comm, {{}});
  const auto graph = batch.Capture();
  batch.Replay(*graph);
  const auto wakeups = [] {
    uint64_t count = 0;
    int threads = 0;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      std::ifstream status(task.path() / "status");
      std::string word;
      if (!(status >> word >> word) || !word.starts_with("allfold")) continue;
      ++threads;
      while (status >> word && word != "voluntary_ctxt_switches:") {
      }
      if (status >> word) count += std::stoull(word);
    }
    Require(threads > 0, "to find the library's threads");
    return count;
  };
  Sleep(0.2);
  const uint64_t before = wakeups();
  Sleep(2);
  const uint64_t count = wakeups() - before;
  Require(count <= 4, Text("at most 4 wake-ups in 2 s, not ", count));
  rank.Barrier();
  batch.Replay(*graph);
}

}  // namespace
}  // namespace allfold::multirank
