// Kills, stops or aborts a random rank at a random moment. A round passes if nothing hangs, every
// result that is reported as good is right, and, as the fixture checks, nothing leaks.
#include <algorithm>
#include <atomic>
#include <csignal>
#include <mutex>
#include <thread>

#include "tests/support/batch.h"

namespace allfold::multirank {
namespace {

enum class Fault : uint8_t { kKill, kStop, kAbort };
enum class Phase : uint8_t { kJoin, kCollectives, kGroup, kRestart };

class Round {
 public:
  explicit Round(Rank& rank)
      : rank_(rank),
        random_((rank.round() * 100) + rank.size()),
        victim_(static_cast<int>(random_.Below(rank.size()))),
        fault_(rank.layout().processes == 1 ? Fault::kAbort : static_cast<Fault>(random_.Below(3))),
        phase_(static_cast<Phase>(random_.Below(4))),
        delay_(1e-6 * static_cast<double>(random_.Below(rank.on_gpu() ? 40'000 : 4000) >>
                                          random_.Below(5))) {}

  void Play() {
    const Outcome outcome = Script();
    const std::string story =
        Text("fault ", static_cast<int>(fault_), " of rank ", victim_, " in phase ",
             static_cast<int>(phase_), " led to ", outcome.Describe());
    Doing(story);
    if (rank_.index() == victim_) {
      if (!striker_.joinable()) Strike();
      if (striker_.joinable()) striker_.join();
    }
    const allfold_error_code expected =
        fault_ == Fault::kKill ? ALLFOLD_ERROR_CODE_PEER_LOST : ALLFOLD_ERROR_CODE_ABORTED;
    // A rank that gives up making a communicator is lost to those that have made it.
    Require(outcome.code == expected || outcome.code == ALLFOLD_ERROR_CODE_PEER_LOST ||
                (outcome.code == ALLFOLD_ERROR_CODE_TIMEOUT && NeedsTimeout()),
            "another error, but " + story);
    rank_.Quietly([] {});
  }

 private:
  // Otherwise the timeout is long, and the others must hear of the fault sooner.
  bool NeedsTimeout() const { return fault_ == Fault::kStop || phase_ == Phase::kJoin; }

  // Runs until the first error.
  Outcome Script() {
    const char* timeout = rank_.on_gpu() ? "1500ms" : "150ms";
    Options options = {{"workspace_size", "1M"}, {"one_shot_max_size", "4K"}};
    if (NeedsTimeout()) options.emplace_back("timeout", timeout);
    const Config config = rank_.Configure(options);
    Must(allfold_config_set_interrupt_callback(
        config.get(), [](void* round) { return static_cast<Round*>(round)->aborted_.load(); },
        this));
    const allfold_unique_id id = rank_.NewId();
    allfold_comm* handle = nullptr;

    Begin(Phase::kJoin);
    Outcome outcome = allfold_comm_new(&id, rank_.index(), rank_.size(), config.get(), &handle);
    Keep(parent_, handle);
    if (!outcome.ok()) return outcome;

    Begin(Phase::kCollectives);
    if (outcome = Exercise(parent_); !outcome.ok()) return outcome;

    Begin(Phase::kGroup);
    const std::array<int32_t, 2> members = {victim_, (victim_ + 1) % rank_.size()};
    handle = nullptr;
    outcome = allfold_comm_new_group(parent_.get(), members.data(), 2, nullptr, &handle);
    Keep(group_, handle);
    if (outcome.ok() && group_) outcome = Exercise(group_);
    if (!outcome.ok()) return outcome;

    Begin(Phase::kRestart);
    while (outcome.ok()) {
      outcome = allfold_comm_shutdown(parent_.get());
      if (outcome.ok()) outcome = allfold_comm_restart(parent_.get());
      if (outcome.ok()) outcome = Exercise(parent_);
    }
    return outcome;
  }

  static Outcome Exercise(Comm& comm) {
    Random random(comm.Draw());
    Calls calls(6);
    for (Call& call : calls) {
      const auto collective = static_cast<allfold_collective>(random.Below(7));
      call = RandomCall(random, collective, comm.size(), 100'000);
    }
    // One at a time, so that each result before the failure is checked.
    Outcome outcome;
    for (size_t i = 0; i < calls.size() && outcome.ok(); ++i)
      outcome = Batch(comm, {calls[i]}).Try();
    return outcome;
  }

  void Begin(Phase phase) {
    Doing(Text("phase ", static_cast<int>(phase)));
    if (phase != phase_ || rank_.index() != victim_) return;
    striker_ = std::thread([this] {
      Sleep(delay_);
      Strike();
    });
  }

  void Strike() {
    if (fault_ != Fault::kAbort) {
      rank_.Go();
      std::raise(fault_ == Fault::kKill ? SIGKILL : SIGSTOP);
    }
    const std::scoped_lock lock(mutex_);
    aborted_ = true;
    for (const Comm* comm : {&parent_, &group_}) allfold_comm_abort(comm->get(), nullptr);
  }

  void Keep(Comm& comm, allfold_comm* handle) {
    const std::scoped_lock lock(mutex_);
    comm = rank_.Adopt(handle);
    if (aborted_) allfold_comm_abort(handle, nullptr);
  }

  Rank& rank_;
  Random random_;
  int victim_;
  Fault fault_;
  Phase phase_;
  double delay_;
  std::mutex mutex_;  // Keeps the striker from communicators that are being assigned.
  std::atomic<bool> aborted_ = false;
  Comm parent_;
  Comm group_;
  std::thread striker_;
};

SCENARIO(Faults, AtRandomMoments, .cpu = "t3 p4", .cuda = "p2",
         .cpu_rounds = NumberFromEnvironment("MULTIRANK_FAULT_ROUNDS", 20),
         .gpu_rounds = NumberFromEnvironment("MULTIRANK_FAULT_ROUNDS", 3)) {
  Round(rank).Play();
}

}  // namespace
}  // namespace allfold::multirank
