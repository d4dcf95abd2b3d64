#include "core/bootstrap/star.h"

#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <system_error>
#include <utility>

#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {
namespace {

Descriptor MakeEvent() {
  Descriptor event(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!event.valid()) throw DescriptorError("opening an eventfd", errno);
  return event;
}

// Signals are the application's business, so the thread is born with all of them blocked.
std::thread StartThread(std::function<void()> body) {
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  const auto restore = [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restorer(&previous);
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

Star::Star(int rank, int size, std::vector<Link> links, const ChannelOptions& options)
    : rank_(rank),
      size_(size),
      options_(options),
      wake_(MakeEvent()),
      links_(std::move(links)),
      gone_(links_.size()),
      tally_(rank == 0 ? size : 0),
      // The listener takes no lock, so Health may be failed under `mutex_`.
      subscription_(*options.health, [this](const Error&) { Wake(); }) {
  gone_[0] = rank_ == 0;  // Rank 0 has no link to itself.
  Wake();                 // Messages may have come in behind the welcome.
  thread_ = StartThread([this] { Run(); });
}

Star::~Star() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  Wake();
  thread_.join();
  Guarded(*options_.health, [this] {
    AnnounceFailure();
    Broadcast({Kind::kGoodbye, {rank_, calls_}});
    CloseAll(links_);
  });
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
  if (result_) return std::move(*result_);
  AnnounceFailure();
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
  const int64_t serial = next_survey_++;
  std::vector<std::optional<uint64_t>>& answers = surveys_[serial];
  answers.resize(size_);
  answers[rank_] = progress_.load(std::memory_order_relaxed);
  Broadcast({Kind::kSurvey, {rank_, serial}});
  if (Backlogged()) Wake();
  changed_.wait_until(lock, DeadlineAfter(patience), [&] {
    return options_.health->failed() ||
           std::ranges::all_of(answers, [](const auto& answer) { return answer.has_value(); });
  });
  return std::move(surveys_.extract(serial).mapped());
}

void Star::Offer(std::string_view topic, std::string_view bytes, bool waits) {
  Message contribution{
      Kind::kContribution, {waits ? 1 : 0}, {std::string(topic), std::string(bytes)}};
  ++steps_;
  if (rank_ == 0) {
    Count(0, contribution);
  } else {
    links_[0].Send(contribution);
  }
  if (Backlogged()) Wake();
}

// Rank 0 also waits until the results are with the kernel, which delivers them after it has gone.
void Star::Await(std::unique_lock<std::mutex>& lock, std::string_view topic,
                 Clock::duration extra) {
  Clock::time_point deadline = DeadlineAfter(options_.timeout) + extra;
  bool asked = false;
  while (!result_ || (rank_ == 0 && Backlogged())) {
    options_.health->Check();
    if (rank_ != 0 && gone_[0]) throw LeftError(0, '"' + std::string(topic) + '"');
    if (Clock::now() >= deadline) {
      if (rank_ == 0) tally_.Expire(steps_ - 1, 0, options_.timeout.count());
      if (rank_ == 0 || asked) {
        throw Annotated(TimeoutError(rank_, Backlogged().value_or(0), options_.timeout),
                        "at \"" + std::string(topic) + '"');
      }
      links_[0].Send({Kind::kOverdue, {steps_ - 1, options_.timeout.count()}});
      asked = true;
      deadline = Clock::now() + kGrace;
    }
    if (options_.interrupted) {
      const bool had_result = result_.has_value();
      lock.unlock();
      if (options_.interrupted()) throw InterruptedError(rank_);
      lock.lock();
      if (result_.has_value() != had_result) continue;
    }
    changed_.wait_until(lock, std::min(deadline, Clock::now() + SliceFor(options_)));
  }
}

void Star::Wake() const { eventfd_write(wake_.get(), 1); }

void Star::Run() {
  pthread_setname_np(pthread_self(), "allfold");
  for (bool running = true; running;) {
    // Turn throws only if it cannot wait, and then it would do so again.
    running = false;
    Guarded(*options_.health, [&] { running = Turn(); });
  }
}

bool Star::Turn() {
  Poller poller;
  poller.Add(wake_.get());
  std::unique_lock lock(mutex_);
  for (const Link& link : links_) link.Watch(poller);
  const bool ticking = departure_.has_value();
  lock.unlock();
  poller.Wait(ticking ? kSlice : UntilTick());
  eventfd_t wakes = 0;
  if (poller.Ready(wake_.get())) eventfd_read(wake_.get(), &wakes);

  lock.lock();
  for (int peer = 0; peer < std::ssize(links_); ++peer) {
    Guarded(*options_.health, [&] {
      links_[peer].Pump(poller);
      Receive(peer);
    });
  }
  if (departure_ && calls_.load(std::memory_order_relaxed) > departure_->calls) {
    options_.health->Fail(
        LeftError(departure_->rank, "collective number " + std::to_string(departure_->calls + 1)));
  }
  AnnounceFailure();
  if (stopping_) return false;
  const bool news = result_ || options_.health->failed() || (rank_ != 0 && gone_[0]);
  lock.unlock();
  if (news) changed_.notify_all();
  Guarded(*options_.health, [this] { RunTick(); });
  return true;
}

void Star::RunTick() {
  const std::scoped_lock lock(tick_mutex_);
  if (!tick_ || Clock::now() < next_tick_) return;
  next_tick_ = Clock::now() + kSlice;  // In case it throws.
  const std::chrono::milliseconds pause = tick_();
  next_tick_ = DeadlineAfter(pause);
}

std::chrono::milliseconds Star::UntilTick() {
  const std::scoped_lock lock(tick_mutex_);
  if (!tick_) return std::chrono::milliseconds(-1);
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::max<Clock::duration>(next_tick_ - Clock::now(), {}));
}

void Star::Receive(int peer) {
  while (std::optional<Message> message = links_[peer].Next()) {
    Guarded(*options_.health, [&] { Handle(peer, *message); });
  }
  if (!links_[peer].ended() || gone_[peer]) return;
  gone_[peer] = true;
  throw links_[peer].error() == EPROTO ? MalformedError(peer) : LostError(peer);
}

void Star::Handle(int peer, Message& message) {
  const Kind kind = message.kind;
  if (kind == Kind::kFailure) throw FailureOf(message);
  if (kind == Kind::kGoodbye) {
    NoteDeparture(peer, message);
  } else if (kind == Kind::kSurvey) {
    AnswerSurvey(peer, message);
  } else if (kind == Kind::kProgress) {
    RouteProgress(peer, message);
  } else if (rank_ == 0 && kind == Kind::kContribution && message.parts.size() == 2) {
    if (!options_.health->failed()) Count(peer, message);
  } else if (rank_ == 0 && kind == Kind::kOverdue) {
    tally_.Expire(message.Number(0), peer, message.Number(1));
  } else if (rank_ != 0 && kind == Kind::kResult && std::ssize(message.parts) == size_) {
    result_ = std::move(message.parts);
  } else if (kind != Kind::kHeartbeat) {  // Those trail the roll call that made this channel.
    throw MalformedError(peer);
  }
}

void Star::Count(int rank, Message& contribution) {
  std::optional<Tally::Step> step = tally_.Add(
      rank, contribution.parts[0], std::move(contribution.parts[1]), contribution.Number(0) == 1);
  if (!step) return;
  Message result{Kind::kResult, {}, std::move(step->parts)};
  const Frame frame = MakeFrame(result);
  for (const int waiter : step->waiters) {
    if (waiter == 0) result_ = result.parts;
    links_[waiter].Send(frame);
  }
}

void Star::NoteDeparture(int peer, const Message& goodbye) {
  const int64_t rank = goodbye.Number(0);
  const int64_t calls = goodbye.Number(1);
  if (rank < 0 || rank >= size_ || calls < 0) throw MalformedError(peer);
  if (rank == peer) {
    gone_[peer] = true;
    links_[peer] = {};
  }
  // Only the lowest count can fail anyone, so a whole job's leaving takes one relay.
  if (!departure_ || calls < departure_->calls) {
    departure_ = {static_cast<int>(rank), calls};
    if (rank_ == 0) Broadcast(goodbye);
  }
  if (rank_ == 0) tally_.Leave(peer);
}

void Star::AnswerSurvey(int peer, const Message& survey) {
  const auto progress = static_cast<int64_t>(progress_.load(std::memory_order_relaxed));
  links_[peer].Send({Kind::kProgress, {survey.Number(0), survey.Number(1), rank_, progress}});
  for (int other = 0; other < std::ssize(links_); ++other) {
    if (other != peer) links_[other].Send(survey);
  }
}

void Star::RouteProgress(int peer, const Message& progress) {
  const int64_t asker = progress.Number(0);
  const int64_t rank = progress.Number(2);
  if (asker < 0 || asker >= size_ || rank < 0 || rank >= size_) throw MalformedError(peer);
  if (asker != rank_) {
    if (rank_ == 0) links_[asker].Send(progress);
  } else if (const auto survey = surveys_.find(progress.Number(1)); survey != surveys_.end()) {
    survey->second[rank] = static_cast<uint64_t>(progress.Number(3));
    changed_.notify_all();
  }
}

void Star::Broadcast(const Message& message) {
  const Frame frame = MakeFrame(message);
  for (Link& link : links_) link.Send(frame);
}

void Star::AnnounceFailure() {
  if (failure_announced_) return;
  try {
    options_.health->Check();
  } catch (const Error& cause) {
    failure_announced_ = true;
    Broadcast(FailureMessage(cause));
  }
}

std::optional<int> Star::Backlogged() const {
  for (int peer = 0; peer < std::ssize(links_); ++peer) {
    if (links_[peer].backlogged()) return peer;
  }
  return std::nullopt;
}

}  // namespace allfold::bootstrap
