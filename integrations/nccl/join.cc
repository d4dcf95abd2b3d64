#include "integrations/nccl/join.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstring>
#include <functional>
#include <string_view>
#include <thread>

#include "core/base/blocked_signals.h"
#include "core/base/parse.h"
#include "integrations/nccl/table.h"

namespace allfold::shim {
namespace {

using Clock = std::chrono::steady_clock;

// Where the library hands calls to NCCL by default, on NVLink.
constexpr uint64_t kDefaultMaxSize = uint64_t{8} << 20;

// NCCL has no timeout, and a peer may compile for hours. A death is noticed without one.
constexpr const char* kDefaultTimeout = "168h";

// But all ranks start to join together, so one that does not show up has been unable to.
constexpr std::chrono::seconds kJoinLimit(60);
constexpr std::chrono::seconds kDeterministicJoinLimit(300);  // allfold may start NCCL too.

// A peer may have made this communicator in one group with another that this rank is yet to make.
// It cannot start to join before we have returned, so after this long the join goes on behind.
constexpr std::chrono::seconds kPatience(10);

// The ranks take the maximum of each word. A value that is given beside its complement is the same
// on all ranks if the two maxima are complements too.
struct Facts {
  int32_t deterministic;
  std::array<int32_t, 2> place;
  std::array<int32_t, 2> place_complement;

  bool InOnePlace() const {
    return place[0] == ~place_complement[0] && place[1] == ~place_complement[1];
  }
};

// Rank 0 fills this in, and the others give zeros.
struct Invitation {
  int32_t failed;
  std::array<int32_t, ALLFOLD_UNIQUE_ID_SIZE> id;
};

// Ranks with one value can meet by an ID that has no address.
uint64_t Place() {
  std::array<char, 64> boot_id{};
  const int file = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
  if (file >= 0 && read(file, boot_id.data(), boot_id.size() - 1) < 0) boot_id = {};
  if (file >= 0) close(file);
  struct stat network = {};
  stat("/proc/self/ns/net", &network);
  return std::hash<std::string>()(boot_id.data() + std::to_string(network.st_ino));
}

Facts OwnFacts() {
  const uint64_t place = Place();
  const auto low = static_cast<int32_t>(place);
  const auto high = static_cast<int32_t>(place >> 32);
  return {WantsDeterminism(), {low, high}, {~low, ~high}};
}

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Runs `body`, and returns the failure that it threw.
template <typename Body>
std::optional<Failure> Attempt(const Body& body) {
  try {
    body();
    return std::nullopt;
  } catch (const Failure& failure) {
    return failure;
  } catch (const std::exception& error) {
    return Failure{kSystemError, error.what()};
  }
}

// What the library's callbacks see, for as long as its communicator lives.
struct Listener {
  std::function<bool()> gives_up;
  std::atomic<bool> joined = false;
};

class Joiner {
 public:
  // The program cannot yet abort a child, so the abort of its `parent` counts.
  Joiner(Member& member, const Member* parent) : member_(member), parent_(parent) {}

  void Run() {
    terms_.failure = Attempt([&] { Agree(); });
    if (terms_.failure) terms_.obstacle = "the ranks could not talk through NCCL";
    if (!terms_.obstacle.empty()) ours_.reset();
    if (!ours_) terms_.backend = nullptr;
    listener_->joined = ours_ != nullptr;
    Attempt(WatchForExit);
    member_.Settle(terms_, ours_, ours_ ? gpu_ : nullptr);
  }

 private:
  bool Cancelled() const { return member_.aborted || (parent_ != nullptr && parent_->aborted); }

  void Await(bool stream_too) {
    for (;; Nap()) {
      if (Cancelled()) throw Failure{kInvalidUsage, "the communicator was aborted"};
      const Result state = member_.NcclState();
      Check(state);
      if (state == kSuccess && (!stream_too || gpu_->IsIdle())) return;
    }
  }

  template <typename Words>
  Words Maximum(Words words) {
    static_assert(sizeof(Words) <= Gpu::kScratchSize);
    constexpr size_t kCount = sizeof(Words) / 4;
    std::byte* scratch = gpu_->scratch();
    gpu_->Copy(scratch, &words, sizeof(words), gpu_->stream());
    member_.WithNccl([&] {
      const Result result =
          Forward(&Nccl::ncclAllReduce, scratch, scratch, kCount, ALLFOLD_DTYPE_INT32,
                  ALLFOLD_OP_MAX, member_.comm(), gpu_->stream());
      if (result == kInProgress) member_.nonblocking = true;
      Check(result);
    });
    Await(true);
    gpu_->Copy(&words, scratch, sizeof(words), gpu_->stream());
    while (!gpu_->IsIdle()) Nap();
    return words;
  }

  // Every rank makes the same calls of Maximum, whatever goes wrong for it alone in between.
  void Agree() {
    Await(false);
    member_.WithNccl([&] {
      Check(Forward(&Nccl::ncclCommCount, member_.comm(), &terms_.size));
      Check(Forward(&Nccl::ncclCommUserRank, member_.comm(), &terms_.rank));
      Check(Forward(&Nccl::ncclCommCuDevice, member_.comm(), &terms_.device));
    });
    if (terms_.size == 1) {
      terms_.obstacle = "it has one rank";
      return;
    }
    gpu_ = Gpu::Borrow(terms_.device);
    gpu_->AdoptThread();
    const Facts facts = Maximum(OwnFacts());
    member_.peers_arrived = true;
    terms_.deterministic = facts.deterministic != 0;
    if (!terms_.deterministic && !facts.InOnePlace()) {
      return StandAside(0, "the ranks are on several machines, or in several network namespaces");
    }

    Invitation invitation{};
    std::optional<Failure> failure;
    if (terms_.rank == 0) failure = Attempt([&] { invitation = Invite(facts.InOnePlace()); });
    invitation.failed = failure.has_value();
    invitation = Maximum(invitation);
    if (invitation.failed != 0) return StandAside(0, failure ? failure->message : "");

    failure = Attempt([&] { Join(invitation); });
    const int lowest_failed =
        terms_.size - Maximum<int32_t>(failure ? terms_.size - terms_.rank : 0);
    if (lowest_failed < terms_.size) StandAside(lowest_failed, failure ? failure->message : "");
  }

  static Invitation Invite(bool in_one_place) {
    const bool needs_address = !in_one_place && ReadVariable("ALLFOLD_ADDRESS").empty();
    allfold_unique_id id{};
    Check(allfold_unique_id_generate(needs_address ? HostName().c_str() : nullptr, &id));
    Invitation invitation{};
    for (size_t i = 0; i < invitation.id.size(); ++i) invitation.id[i] = id.bytes[i];
    return invitation;
  }

  void Join(const Invitation& invitation) {
    allfold_unique_id id{};
    for (size_t i = 0; i < invitation.id.size(); ++i) id.bytes[i] = invitation.id[i];

    allfold_config* config = nullptr;
    Check(allfold_config_new(&config));
    const std::shared_ptr<allfold_config> owner(config, allfold_config_free);
    Check(allfold_config_set_device(config, terms_.device));
    // The program's NCCL takes the rest. Only ordered reductions need one of allfold's own.
    if (!terms_.deterministic) Check(allfold_config_set_option(config, "backend", "native"));
    if (ReadVariable("ALLFOLD_TIMEOUT").empty()) {
      Check(allfold_config_set_option(config, "timeout", kDefaultTimeout));
    }
    // Many programs never ask for a communicator's state, and would see only NaN.
    if (ReadVariable("ALLFOLD_LOG").empty()) {
      Check(allfold_config_set_option(config, "log", "error"));
      const auto say = [](void* listener, allfold_log_level /*level*/, const char* line) {
        if (static_cast<Listener*>(listener)->joined) SayOnce(line);
      };
      Check(allfold_config_set_log_callback(config, say, listener_.get()));
    }
    const auto limit = terms_.deterministic ? kDeterministicJoinLimit : kJoinLimit;
    const auto deadline = Clock::now() + limit;
    listener_->gives_up = [this, deadline] { return Cancelled() || Clock::now() > deadline; };
    const auto interrupt = [](void* context) {
      const auto& listener = *static_cast<Listener*>(context);
      return !listener.joined && listener.gives_up();
    };
    Check(allfold_config_set_interrupt_callback(config, interrupt, listener_.get()));

    allfold_comm* comm = nullptr;
    allfold_error* error = allfold_comm_new(&id, terms_.rank, terms_.size, config, &comm);
    if (error != nullptr && Clock::now() > deadline) {
      allfold_error_free(error);
      throw Failure{kSystemError,
                    "the ranks did not meet within " + std::to_string(limit.count()) + " s"};
    }
    Check(error);
    ours_.reset(comm, [listener = listener_](allfold_comm* unused) { allfold_comm_free(unused); });

    allfold_route route{};
    Check(allfold_comm_get_route(comm, ALLFOLD_COLLECTIVE_ALL_REDUCE, 1, ALLFOLD_DTYPE_FLOAT32,
                                 &route));
    terms_.backend = allfold_backend_get_name(route.backend);
    // The library has checked this variable, and that the ranks agree on it.
    const uint64_t max_size =
        ParseSize(ReadVariable("ALLFOLD_NATIVE_MAX_SIZE")).value_or(kDefaultMaxSize);
    terms_.through_nccl = route.backend == ALLFOLD_BACKEND_NCCL;
    terms_.max_size = terms_.through_nccl ? 0 : max_size;
  }

  // Only `speaker` is sure to know the reason.
  void StandAside(int speaker, const std::string& reason) {
    terms_.obstacle =
        reason.empty() ? "rank " + std::to_string(speaker) + " could not join" : reason;
    if (terms_.rank != speaker || Cancelled()) return;
    SayOnce("a communicator of " + std::to_string(terms_.size) + " ranks " +
            (terms_.deterministic ? "cannot reduce in deterministic mode: " : "stays on NCCL: ") +
            terms_.obstacle);
  }

  Member& member_;
  const Member* parent_;
  Terms terms_;
  std::shared_ptr<Gpu> gpu_;
  std::shared_ptr<Listener> listener_ = std::make_shared<Listener>();
  std::shared_ptr<allfold_comm> ours_;
};

void InBackground(const std::function<void()>& work) {
  const BlockedSignals blocked;
  std::thread(work).detach();
}

Comm Peek(const Birth& birth) { return __atomic_load_n(birth.slot.get(), __ATOMIC_ACQUIRE); }

// The child of a non-blocking parent, which is "in progress" until the child has joined.
void DeliverChild(const Birth& birth) {
  Member& parent = *birth.parent;
  std::shared_ptr<Member> child;
  const std::optional<Failure> failure = Attempt([&] {
    for (parent.AwaitNccl(); Peek(birth) == nullptr; parent.AwaitNccl()) Nap();
    child = AddMember(Peek(birth));
    Joiner(*child, &parent).Run();
    parent.WithNccl([&] { __atomic_store_n(birth.destination, child->comm(), __ATOMIC_RELEASE); });
  });
  if (failure && child) {
    RemoveMember(child->comm());
    child->Release();
    Forward(&Nccl::ncclCommAbort, child->comm());
  }
  // An abort that is under way may still let NCCL write to the slot.
  if (failure && !child) static_cast<void>(new std::shared_ptr<Comm>(birth.slot));
  --parent.unborn_children;
}

// Returns the member if the caller is to wait for it.
std::shared_ptr<Member> Start(const Birth& birth, bool in_progress) {
  Comm comm = birth.comm;
  if (birth.parent) {
    // NCCL returns success from a split that it has only begun.
    comm = birth.parent->NcclState() == kInProgress ? nullptr : Peek(birth);
    if (comm == nullptr) {
      ++birth.parent->unborn_children;
      InBackground([birth] { DeliverChild(birth); });
      return nullptr;
    }
  }
  auto member = AddMember(comm);
  const bool waits = birth.parent || (!in_progress && member->NcclState() != kInProgress);
  member->nonblocking = !waits;
  const auto failure = Attempt([&] { InBackground([member] { Joiner(*member, nullptr).Run(); }); });
  if (failure) member->Settle({.obstacle = failure->message, .failure = failure}, nullptr, nullptr);
  return waits ? member : nullptr;
}

}  // namespace

Result Deliver(const std::vector<Birth>& births, Result result) {
  std::vector<std::shared_ptr<Member>> awaited(births.size());
  for (size_t i = 0; i < births.size(); ++i) {
    if (!Failed(result)) {
      awaited[i] = Start(births[i], result == kInProgress);
    } else if (births[i].parent) {
      *births[i].destination = Peek(births[i]);
    }
  }
  const auto deadline = Clock::now() + kPatience;
  for (size_t i = 0; i < births.size(); ++i) {
    const Member* member = awaited[i].get();
    if (member == nullptr) continue;
    while (member->joining() && (member->peers_arrived || Clock::now() < deadline)) Nap();
    if (births[i].parent) *births[i].destination = member->comm();
    if (member->joining() || !member->terms().failure) continue;
    result = Explain(member->terms().failure->result, member->terms().failure->message);
  }
  return result;
}

}  // namespace allfold::shim
