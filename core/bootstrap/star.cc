#include "core/bootstrap/star.h"

#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <ranges>
#include <system_error>
#include <utility>

#include "core/base/blocked_signals.h"
#include "core/base/stopwatch.h"
#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {
namespace {

// How long ranks whose topics differ wait for the others, to see who is the odd one out.
constexpr std::chrono::seconds kDisputeHold(1);

// A rank 0 that has been stopped first hears what the others have sent, or were waiting to send.
constexpr std::chrono::milliseconds kHearing(50);

// How long a result may trail a quicker rank's failure.
constexpr std::chrono::milliseconds kLastWord(500);

Descriptor MakeEvent() {
  Descriptor event(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!event.valid()) throw DescriptorError("opening an eventfd", errno);
  return event;
}

// Signals are the application's business, so the thread is born with all of them blocked.
std::thread StartThread(std::function<void()> body) {
  const BlockedSignals blocked;
  try {
    return std::thread(std::move(body));
  } catch (const std::system_error& error) {
    throw SystemError("starting the control plane's thread", error.code().value());
  }
}

// Runs `work`, and turns what it throws into the communicator's failure.
template <typename Work>
void Guarded(Health& health, Work work) {
  try {
    work();
  } catch (const Error& error) {
    health.Fail(error);
  } catch (const std::bad_alloc&) {
    health.Fail(SystemError("serving the control plane", ENOMEM));
  } catch (const std::exception& error) {
    health.Fail({ErrorCode::kInternal, error.what()});
  }
}

void CheckSize(std::string_view topic, std::string_view bytes) {
  if (bytes.size() <= kMaxContribution) return;
  throw Error(ErrorCode::kInvalidArgument, "the control message for \"" + std::string(topic) +
                                               "\" has " + std::to_string(bytes.size()) +
                                               " bytes, and the limit is " +
                                               std::to_string(kMaxContribution));
}

}  // namespace

Star::Star(int rank, int size, std::map<int, Link> links, bool second_hand,
           const ChannelOptions& options)
    : rank_(rank),
      size_(size),
      options_(options),
      wake_(MakeEvent()),
      mesh_(rank, size, std::move(links), second_hand),
      news_(mesh_, *options.health),
      surveyor_(mesh_),
      tally_(rank == 0 ? size : 0),
      herald_(
          *options.health, [this](const Error& cause) { OnFailure(cause); },
          Health::Order::kBeforeCallers),
      subscription_(*options.health, [this](const Error&) { Wake(); }) {
  Wake();  // Messages may have come in behind the welcome.
  thread_ = StartThread([this] { Run(); });
}

Star::~Star() {
  if (!thread_.joinable()) return;
  Stop();
  const std::scoped_lock lock(mutex_);
  Guarded(*options_.health, [this] {
    news_.WriteLastLetters();
    mesh_.Close(news_.Goodbye());
  });
}

void Star::Open(Directory directory, Gate gate) {
  const std::scoped_lock lock(mutex_);
  mesh_.Open(std::move(directory), std::move(gate));
  news_.WatchNeighbours();
  Wake();
}

Directory Star::directory() {
  const std::scoped_lock lock(mutex_);
  return mesh_.directory();
}

// The others dial rank 0. It dials them too if they may not reach it, or are slow to come.
std::optional<int> Star::Connect() {
  const auto missing = [this](int rank) {
    return (rank == 0) != (rank_ == 0) && !mesh_.linked(rank) && !mesh_.left(rank);
  };
  const auto ranks = std::views::iota(0, size_);
  std::unique_lock lock(mutex_);
  for (const int rank : ranks | std::views::filter(missing)) {
    mesh_.Want(rank, rank_ == 0 ? mesh_.TimeToBeDialled(rank) : Clock::duration());
  }
  connecting_ = true;
  Wake();
  changed_.wait_for(lock, kSlice, [&] { return std::ranges::none_of(ranks, missing); });
  connecting_ = false;
  const auto first = std::ranges::find_if(ranks, missing);
  if (first == ranks.end()) return std::nullopt;
  if (const std::optional<Error>& shortage = mesh_.shortage()) throw Error(*shortage);
  return *first;
}

std::vector<std::string> Star::AllGather(std::string_view topic, std::string_view bytes,
                                         Clock::duration extra) {
  CheckSize(topic, bytes);
  options_.health->Check();
  std::unique_lock lock(mutex_);
  result_.reset();
  Guarded(*options_.health, [&] {
    Offer(topic, bytes, true);
    Await(lock, topic, extra);
  });
  if (!lock.owns_lock()) lock.lock();
  // A step that was completed stands, even if a quicker rank has failed since.
  if (!result_) AwaitLastWord(lock);
  if (result_) return std::move(*result_);
  throw Error(options_.health->Fail({ErrorCode::kInternal, "a step ended without a result"}));
}

void Star::Contribute(std::string_view topic, std::string_view bytes) {
  CheckSize(topic, bytes);
  options_.health->Check();
  const std::scoped_lock lock(mutex_);
  Guarded(*options_.health, [&] { Offer(topic, bytes, false); });
  options_.health->Check();
}

void Star::SetTick(Tick tick) {
  const std::scoped_lock lock(tick_mutex_);
  tick_ = std::move(tick);
  next_tick_ = {};
  Wake();
}

std::vector<std::optional<uint64_t>> Star::Survey(std::chrono::nanoseconds patience) {
  std::unique_lock lock(mutex_);
  const int64_t serial = surveyor_.Begin(patience);
  Wake();
  changed_.wait(lock, [&] { return options_.health->failed() || surveyor_.Done(serial); });
  return surveyor_.End(serial);
}

Succession Star::Regroup(const ChannelOptions& options) {
  if (!thread_.joinable()) {
    throw Error(ErrorCode::kInvalidState,
                "the survivors of a communicator can be gathered only once, and " +
                    RankName(rank_) + " has already tried");
  }
  options_.health->Fail(
      {ErrorCode::kAborted, RankName(rank_) + " has begun to gather the survivors", rank_});
  Stop();
  const auto close = [this](Mesh* mesh) {
    Guarded(*options_.health, [&] { mesh->Close(news_.Goodbye()); });
  };
  const std::unique_ptr<Mesh, decltype(close)> closer(&mesh_, close);
  if (left_out_) throw LeftOutError(rank_);
  news_.AnnounceFailure();
  return RollCall(mesh_, options);
}

void Star::Offer(std::string_view topic, std::string_view bytes, bool waits) {
  Message contribution{
      Kind::kContribution, {waits ? 1 : 0}, {std::string(topic), std::string(bytes)}};
  ++steps_;
  if (rank_ == 0) {
    Count(0, contribution);
  } else {
    mesh_.Send(0, contribution);
  }
  if (mesh_.Backlogged() || tally_.disputed()) Wake();
}

// Rank 0 also waits until the results are with the kernel, which delivers them after it has gone.
void Star::Await(Lock& lock, std::string_view topic, Clock::duration extra) {
  Stopwatch stopwatch(SliceFor(options_));
  std::chrono::nanoseconds limit = Capped(options_.timeout) + extra;
  bool asked = false;
  const auto done = [this] { return result_ && (rank_ != 0 || !mesh_.Backlogged()); };
  while (!done()) {
    options_.health->Check();
    if (rank_ != 0 && mesh_.left(0)) throw LeftError(0, '"' + std::string(topic) + '"');
    const std::chrono::nanoseconds waited = stopwatch.Elapsed();
    if (waited >= limit) {
      if (rank_ == 0) tally_.Expire(steps_ - 1, 0, options_.timeout.count());
      if (rank_ == 0 || asked) {
        const int silent = rank_ == 0 ? mesh_.Backlogged().value_or(0) : 0;
        throw Annotated(TimeoutError(rank_, silent, options_.timeout),
                        "at \"" + std::string(topic) + '"');
      }
      mesh_.Send(0, {Kind::kOverdue, {steps_ - 1, options_.timeout.count()}});
      asked = true;
      limit = waited + GraceFor(options_.timeout);
    }
    if (options_.interrupted) {
      lock.unlock();
      if (options_.interrupted()) throw InterruptedError(rank_);
      lock.lock();
      if (done()) return;
    }
    changed_.wait_for(lock, std::min<std::chrono::nanoseconds>(limit - waited, SliceFor(options_)));
  }
}

// A neighbour's failure may overtake the result that both were sent. Rank 0's cannot.
void Star::AwaitLastWord(Lock& lock) {
  news_.AnnounceFailure();
  Wake();
  if (!failed_by_peer_) return;
  changed_.wait_for(lock, kLastWord,
                    [this] { return result_ || news_.heard_from_rank_zero() || !mesh_.linked(0); });
}

void Star::Wake() const { eventfd_write(wake_.get(), 1); }

// The process may exit or stop as soon as its caller has the error, so the news goes out first.
// This runs under Health's lock, for which the holder of `mutex_` may be waiting. If so, that one
// sends it.
void Star::OnFailure(const Error& cause) {
  if (inherited()) return;
  const Clock::time_point limit = Clock::now() + kSlice;
  Lock lock(mutex_, std::defer_lock);
  while (!lock.try_lock()) {
    if (Clock::now() >= limit) return;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  try {
    news_.Announce(cause);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the thread tries again.
  }
}

void Star::Stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  Wake();
  thread_.join();
}

void Star::Run() {
  pthread_setname_np(pthread_self(), "allfold");
  for (bool running = true; running;) {
    // Turn throws only if it cannot wait, and then it would do so again.
    running = false;
    Guarded(*options_.health, [&] { running = Turn(); });
  }
  const std::scoped_lock lock(mutex_);
  changed_.notify_all();
}

bool Star::Turn() {
  Clock::time_point due = RunTick();
  Poller poller;
  poller.Add(wake_.get());
  std::unique_lock lock(mutex_);
  due = std::min({due, mesh_.Watch(poller), news_.next_timer(), end_of_dispute_});
  if (!complaints_.empty()) due = std::min(due, complaints_.front().due);
  if (surveyor_.busy()) due = std::min(due, Clock::now() + kSlice);
  lock.unlock();
  poller.Wait(Until(due));
  eventfd_t wakes = 0;
  if (poller.Ready(wake_.get())) eventfd_read(wake_.get(), &wakes);

  lock.lock();
  Health& health = *options_.health;
  const bool was_healthy = !health.failed();
  for (Mesh::Event& event : mesh_.Advance(poller)) Guarded(health, [&] { Handle(event); });
  failed_by_peer_ = failed_by_peer_ || (was_healthy && health.failed());
  if (Clock::now() >= end_of_dispute_) {
    end_of_dispute_ = kNever;
    Guarded(health, [this] { tally_.Settle(); });
  }
  for (; !complaints_.empty() && Clock::now() >= complaints_.front().due; complaints_.pop_front()) {
    const Complaint& first = complaints_.front();
    Guarded(health, [&] { tally_.Expire(first.step, first.waiter, first.timeout_nanoseconds); });
  }
  news_.Advance();
  const bool surveying = surveyor_.busy();
  surveyor_.Advance();
  const bool running = !stopping_;
  const bool changed = result_ || health.failed() || mesh_.left(0) || surveying || connecting_;
  lock.unlock();
  if (changed) changed_.notify_all();
  return running;
}

Clock::time_point Star::RunTick() {
  const std::scoped_lock lock(tick_mutex_);
  if (!tick_) return kNever;
  if (Clock::now() >= next_tick_) {
    next_tick_ = kNever;  // If it throws.
    Guarded(*options_.health, [this] { next_tick_ = DeadlineAfter(tick_()); });
  }
  return next_tick_;
}

void Star::Handle(Mesh::Event& event) {
  const int peer = event.rank;
  switch (event.type) {
    case Mesh::Event::Type::kLost:
      news_.HearLoss(peer);
      return;
    case Mesh::Event::Type::kGarbled:
      throw MalformedError(peer);
    case Mesh::Event::Type::kDeclined:  // It may well have been this rank that was too slow.
      throw Error(ErrorCode::kPeerLost,
                  "a rank gave up, or went on with others, as the survivors were gathered");
    case Mesh::Event::Type::kMessage:
    case Mesh::Event::Type::kLetter:
      break;
  }
  Message& message = event.message;
  const Kind kind = message.kind;
  if (kind == Kind::kFailure) {
    news_.HearFailure(peer, message);
  } else if (kind == Kind::kGoodbye || kind == Kind::kDeparture) {
    news_.HearGoodbye(peer, message);
    if (rank_ == 0 && kind == Kind::kGoodbye && peer != kNoRank) tally_.Leave(peer);
  } else if (kind == Kind::kLeftOut) {
    left_out_ = true;
    if (!message.parts.empty() && !std::exchange(passed_on_, true)) PassOnNotice(mesh_, message);
    throw LeftOutError(rank_);
  } else if (peer == kNoRank || kind == Kind::kRollCall || surveyor_.Handle(peer, message)) {
    // Only the caller can make this rank present. Whoever asks will ask again.
  } else if (rank_ == 0 && kind == Kind::kContribution && message.parts.size() == 2) {
    if (!options_.health->failed()) Count(peer, message);
  } else if (rank_ == 0 && kind == Kind::kOverdue) {
    complaints_.push_back({Clock::now() + kHearing, peer, message.Number(0), message.Number(1)});
  } else if (peer == 0 && kind == Kind::kResult && std::ssize(message.parts) == size_) {
    result_ = std::move(message.parts);
  } else {
    throw MalformedError(peer);
  }
}

void Star::Count(int rank, Message& contribution) {
  std::optional<Tally::Step> step = tally_.Add(
      rank, contribution.parts[0], std::move(contribution.parts[1]), contribution.Number(0) == 1);
  if (tally_.disputed()) end_of_dispute_ = std::min(end_of_dispute_, Clock::now() + kDisputeHold);
  if (!step) return;
  Message result{Kind::kResult, {}, std::move(step->parts)};
  const Frame frame = MakeFrame(result);
  for (const int waiter : step->waiters) {
    if (waiter == 0) result_ = result.parts;
    mesh_.Send(waiter, frame);
  }
}

}  // namespace allfold::bootstrap
