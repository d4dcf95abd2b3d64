#include "core/comm/communicator.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <string>
#include <thread>

#include "core/base/log.h"
#include "core/base/trace.h"
#include "core/call/arguments.h"
#include "core/config/agreement.h"
#include "core/device/runtime.h"
#include "core/device/stream.h"
#include "core/routing/switch_points.h"

namespace allfold {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kSpinTime = std::chrono::milliseconds(5);
constexpr auto kLongestSleep = std::chrono::milliseconds(1);
constexpr auto kInterruptPeriod = std::chrono::milliseconds(25);

// On a GPU the mutex admits one writer, so this needs no read-modify-write.
void Add(std::atomic<uint64_t>& counter, uint64_t amount) {
  counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

uint64_t BytesSent(std::span<const Message> messages) {
  uint64_t bytes = 0;
  for (const Message& message : messages) bytes += message.outgoing ? message.bytes : 0;
  return bytes;
}

size_t MostMessages(const Route& route) {
  return route.backend == BackendKind::kCuda ? kMaxCudaMessages : SIZE_MAX;
}

constexpr Shape kMessages = {.collective = Collective::kSendReceive};

// Benchmarks time the wait, so it oversleeps by no more than about a hundredth of its length.
void Pause(Clock::duration waited) {
  if (waited < kSpinTime) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::min<Clock::duration>(waited / 128, kLongestSleep));
  }
}

}  // namespace

Communicator::Pointer Communicator::Make(Options::Resolved resolved, bool by_launcher) {
  return {new Communicator(std::move(resolved), by_launcher), [](Communicator* unused) {
            if (!unused->lifecycle_.inherited()) delete unused;
          }};
}

Communicator::Turn Communicator::AwaitTurn(std::timed_mutex& mutex, bool after_failure) {
  lifecycle_.CheckProcess();
  Turn turn(mutex, std::try_to_lock);
  const auto& interrupted = lifecycle_.settings().interrupted;
  // By the system's clock, since g++ 12's ThreadSanitizer does not see a lock taken by any other.
  while (!turn && !turn.try_lock_until(std::chrono::system_clock::now() + kInterruptPeriod)) {
    if (!after_failure) lifecycle_.health().Check();
    if (!interrupted || !interrupted()) continue;
    // The peers will make this call, and this rank never will.
    lifecycle_.health().Fail(InterruptedError(rank()));
    throw InterruptedError(rank());
  }
  return turn;
}

Health::Subscription Communicator::PassAbortTo(const Communicator& group, int member) const {
  return {lifecycle_.health(),
          [own = rank(), &health = group.lifecycle_.health(), member](const Error& cause) {
            if (cause.code() != ErrorCode::kAborted || cause.rank() != own) return;
            health.Fail({cause.code(), std::string("in the parent, ") + cause.what(), member});
          }};
}

Communicator::Pointer Communicator::Join(const Options& options, bool by_launcher,
                                         const Connect& connect) {
  const TraceRange range("join");
  Pointer joined = Make(options.Resolve(nullptr), by_launcher);
  Lifecycle& lifecycle = joined->lifecycle_;
  std::unique_ptr<bootstrap::Channel> channel;
  try {
    channel = connect(lifecycle.settings(), lifecycle.channel_options());
  } catch (const Error& error) {
    throw Error(lifecycle.problem().value_or(error));
  }
  joined->lineage_ = Lineage(channel->size());
  lifecycle.Start(std::move(channel), std::nullopt);
  return joined;
}

Communicator::Pointer Communicator::NewChild(const Options& options) const {
  return Make(options.Resolve(&lifecycle_.settings()), false);
}

Communicator::Pointer Communicator::NewGroup(const int32_t* ranks, size_t count,
                                             const Options& options) {
  const TraceRange range("new_group");
  const Turn turn = AwaitTurn();
  Check();
  const std::vector<int> members = AgreeOnMembers(lifecycle_.channel(), ranks, count);
  Pointer group = NewChild(options);
  group->lineage_ = lineage_.NextGroup(members);
  auto channel = lifecycle_.channel().Split(members, group->lifecycle_.channel_options());
  if (!channel) return nullptr;
  const Health::Subscription abort =
      PassAbortTo(*group, static_cast<int>(std::ranges::find(members, rank()) - members.begin()));
  group->lifecycle_.Start(std::move(channel), lifecycle_.topology().ranks_per_gpu);
  group->lineage_.Enroll(group);
  return group;
}

Communicator::Pointer Communicator::NewFromSurvivors(const Options& options) {
  const TraceRange range("new_from_survivors");
  lifecycle_.CheckProcess();
  lifecycle_.Poll();
  if (!lifecycle_.health().failed()) {
    throw Error(ErrorCode::kInvalidState,
                "the communicator has not failed; abort it first, or make a group of it");
  }
  const Turn turn = AwaitTurn(mutex_, /*after_failure=*/true);
  Pointer successor = NewChild(options);
  auto [channel, members] = lifecycle_.channel().Regroup(successor->lifecycle_.channel_options());
  successor->lineage_ = lineage_.NextSuccessor(members);
  const Topology& topology = lifecycle_.topology();
  try {
    successor->lifecycle_.Start(std::move(channel), topology.is_group
                                                        ? std::optional(topology.ranks_per_gpu)
                                                        : std::nullopt);
  } catch (const Error& error) {
    throw successor->lifecycle_.health().ForParent(error);
  }
  successor->lineage_.Enroll(successor);
  return successor;
}

Route Communicator::Admit(const Shape& shape) const {
  lifecycle_.CheckRunning();
  const Route route = lifecycle_.RouteOf(shape);
  if (const Settings& settings = lifecycle_.settings(); settings.log == LogLevel::kDebug) {
    Log(settings, rank(), LogLevel::kDebug,
        Describe(Sign(shape)) + " by " + BackendName(static_cast<int>(route.backend)) + " " +
            AlgorithmName(static_cast<int>(route.algorithm)));
  }
  return route;
}

Route Communicator::Admit(std::span<const Message> messages, uintptr_t stream) const {
  const Route route = Admit(kMessages);
  const device::Scope scope(device());
  residence_.Check(ExtentsOf(messages), device() != kCpuDevice && device::IsCapturing(stream));
  return route;
}

void Communicator::Count(const Route& route, uint64_t bytes) {
  Counter& counter =
      counters_[static_cast<size_t>(route.backend)][static_cast<size_t>(route.algorithm)];
  if (device() == kCpuDevice) {
    ++counter.calls;
    counter.bytes += bytes;
  } else {
    Add(counter.calls, 1);
    Add(counter.bytes, bytes);
  }
}

// Unless it fails or logs, this allocates nothing.
void Communicator::Run(Call call) {
  if (!call.shape.Sends(rank())) call.input = nullptr;
  if (!call.shape.Receives(rank())) call.output = nullptr;
  const Extents extents = CheckCall(call, rank(), world_size());
  const uint64_t bytes = InputBytes(call.shape, world_size());
  const TraceRange range(CollectiveName(call.shape.collective), bytes);

  const Turn turn = AwaitTurn();
  const Route route = Admit(call.shape);
  if (device() == kCpuDevice) {
    residence_.Check(extents.view(), false);
    lifecycle_.channel().CountCall();  // Before it blocks, so that a peer's goodbye releases it.
    lifecycle_.backends().Of(route.backend).Run(call, route.algorithm);
  } else {
    RunOnGpu(call, route, extents.view());
  }
  Count(route, bytes);
}

// The collective comes first, with no data, so that a rank that makes another call is found out.
void Communicator::Run(Call call, const uint64_t* input_counts, const uint64_t* output_counts) {
  const Messages parts = PartsOf(call, input_counts, output_counts, rank(), world_size());
  const uint64_t bytes = call.shape.traits().scatters
                             ? BytesSent(parts)
                             : output_counts[rank()] * SizeOf(call.shape.dtype);
  const TraceRange range(CollectiveName(call.shape.collective), bytes);
  call.input = call.output = nullptr;

  const Turn turn = AwaitTurn();
  const Route route = Admit(call.shape);
  if (device() == kCpuDevice) {
    residence_.Check(ExtentsOf(parts), false);
    lifecycle_.channel().CountCall();
    try {
      lifecycle_.backends().Of(route.backend).Run(call, route.algorithm);
    } catch (const Error&) {
      // The messenger fills the output with NaN.
      if (lifecycle_.health().failed())
        MessengerOf(route).Start(parts, Traffic::kCollective, false);
      throw;
    }
    MessengerOf(route).Start(parts, Traffic::kCollective, false)->Await(std::nullopt);
  } else {
    RunOnGpu(call, route, ExtentsOf(parts));
    call.messages = parts;
    if (!parts.empty()) RunOnGpu(call, route, {});
  }
  Count(route, bytes);
}

void Communicator::RunOnGpu(Call& call, const Route& route, std::span<const Extent> extents) {
  const device::Guard guard(device());
  call.captured = device::IsCapturing(call.stream);
  // An eager native call only launches, which every capture mode allows.
  std::optional<device::RelaxedCapture> relaxed;
  if (call.captured || route.backend != BackendKind::kCuda) relaxed.emplace();
  residence_.Check(extents, call.captured);
  stream_order_.Run(lifecycle_.backends().Of(route.backend), call, route.algorithm);
  // Afterwards, since a call that CUDA refused was never made. NCCL's back end counts its own.
  if (route.backend == BackendKind::kCuda && call.messages.empty()) {
    lifecycle_.channel().CountCall();
  }
}

Messenger& Communicator::MessengerOf(const Route& route) const {
  Messenger* const messenger = lifecycle_.backends().Of(route.backend).messenger();
  if (messenger == nullptr) throw Error(ErrorCode::kInternal, "the back end carries no messages");
  return *messenger;
}

void Communicator::SendReceive(std::span<const Message> messages, uintptr_t stream) {
  CheckApart(messages);
  const TraceRange range(kMessages.traits().name, BytesSent(messages));
  std::shared_ptr<Transfer> transfer;
  {
    const Turn turn = AwaitMessageTurn();
    const Route route = Admit(messages, stream);
    if (device() == kCpuDevice) {
      transfer = MessengerOf(route).Start(messages, Traffic::kUser, false);
    } else {
      StartHeld(messages, stream, route);
    }
    Count(route, BytesSent(messages));
  }
  if (transfer) transfer->Await(std::nullopt);
}

Communicator::Posted Communicator::Post(Messages messages, uintptr_t stream) {
  CheckApart(messages);
  const uint64_t bytes = BytesSent(messages);
  const TraceRange range("request_new", bytes);
  const Turn turn = AwaitMessageTurn();
  const Route route = Admit(messages, stream);
  Posted posted;
  if (device() == kCpuDevice) {
    posted.on_cpu = MessengerOf(route).Start(messages, Traffic::kUser, true);
  } else {
    const device::Scope scope(device());
    posted.on_gpu = held_.Hold(std::move(messages), stream, MostMessages(route));
  }
  Count(route, bytes);
  return posted;
}

void Communicator::StartHeld(std::span<const Message> more, uintptr_t stream, const Route& route) {
  const device::Scope scope(device());
  held_.Start(more, stream, MostMessages(route), [&](std::span<const Message> batch) {
    Call call = {.shape = kMessages, .stream = stream, .messages = batch};
    RunOnGpu(call, route, {});
  });
}

void Communicator::Start(const GpuRequest& request, std::optional<uintptr_t> stream) {
  const Turn turn = AwaitTurn();
  if (request.started) return;
  lifecycle_.CheckRunning();
  const Route route = lifecycle_.RouteOf(kMessages);
  const device::Scope scope(device());
  StartHeld({}, stream ? *stream : lifecycle_.backends().Of(route.backend).SideStream(), route);
}

void Communicator::Abandon(const GpuRequest& request) {
  if (!request.capture) return Start(request, std::nullopt);
  const Turn turn = AwaitTurn();
  held_.Drop(request);
  Log(lifecycle_.settings(), rank(), LogLevel::kWarn,
      "a request was made in a capture and freed without a join, so it is not in the graph");
}

void Communicator::CheckNoRequests() const {
  bool busy = !held_.empty();
  lifecycle_.backends().ForEach([&](Backend& backend) {
    if (Messenger* messenger = backend.messenger()) busy = busy || messenger->Busy();
  });
  if (!busy) return;
  throw Error(ErrorCode::kInvalidState,
              "messages are still on their way; wait for each request before a shutdown");
}

bool Communicator::WaitUntil(const std::function<bool()>& is_done, int64_t timeout_ms) const {
  Check();
  const device::Scope scope(device());
  const auto poll = [&] {
    try {
      return is_done();
    } catch (const Error& error) {
      // A kernel faulted, so this rank's collectives will never arrive: tell the peers now.
      throw Error(lifecycle_.health().Fail(Blame(rank(), error)));
    }
  };
  const Clock::time_point start = Clock::now();
  Clock::duration next_interrupt = kInterruptPeriod;
  while (!poll()) {
    Check();
    const Clock::duration waited = Clock::now() - start;
    if (timeout_ms >= 0 && waited / std::chrono::milliseconds(1) >= timeout_ms) return false;
    if (waited >= next_interrupt) {
      const auto& interrupted = lifecycle_.settings().interrupted;
      if (interrupted && interrupted()) throw InterruptedError(rank());
      next_interrupt = waited + kInterruptPeriod;
    }
    Pause(waited);
  }
  Check();  // A kernel records its failure just before it returns.
  return true;
}

bool Communicator::Wait(uintptr_t stream, int64_t timeout_ms) const {
  Check();
  if (device() == kCpuDevice) return true;
  const TraceRange range("wait");
  const device::Scope scope(device());
  device::CheckNotCapturing(stream);
  if (!WaitUntil([stream] { return device::IsIdle(stream); }, timeout_ms)) return false;
  lifecycle_.backends().ForEach([](Backend& backend) {
    if (!backend.TakeStoppedReplay()) return;
    throw Error(ErrorCode::kInvalidState,
                "a graph was replayed while the communicator was shut down, so its outputs are "
                "not valid; restart the communicator first");
  });
  return true;
}

Route Communicator::GetRoute(const Shape& shape) const {
  CheckShape(shape, world_size());
  return lifecycle_.RouteOf(shape);
}

uint64_t Communicator::DirectCalls() const {
  lifecycle_.CheckProcess();
  uint64_t calls = 0;
  lifecycle_.backends().ForEach([&](Backend& backend) { calls += backend.DirectCalls(); });
  return calls;
}

std::chrono::nanoseconds Communicator::WaitTime(int peer) const {
  lifecycle_.CheckProcess();
  CheckRank("peer", peer, world_size());
  std::chrono::nanoseconds time{};
  lifecycle_.backends().ForEach([&](Backend& backend) { time += backend.WaitTime(peer); });
  return time;
}

void Communicator::SetShutDown(bool shut_down) {
  const TraceRange range(shut_down ? "shutdown" : "restart");
  const Turn turn = AwaitTurn();
  const Turn message_turn = AwaitTurn(message_mutex_);
  Check();
  if (lifecycle_.shut_down() == shut_down) return;
  registrations_.CheckNoScope("a shutdown");
  if (shut_down) CheckNoRequests();
  lifecycle_.SetShutDown(shut_down);
  stream_order_.Reset();
  registrations_.ForgetAll();
  Check();  // The work that a shutdown waited for may have failed.
}

// All ranks take their groups in the order of the names. The first unfinished group in that order
// then has all its members' attention, so groups that overlap cannot deadlock.
void Communicator::SetGroupsShutDown(bool shut_down) {
  const Turn turn = AwaitTurn();
  Check();
  const std::vector<Lineage::Descendant> groups = lineage_.Descendants();
  std::string own = " ";
  for (const Lineage::Descendant& group : groups) own += group.name + " ";
  const std::vector<std::string> names =
      lifecycle_.channel().AllGather(shut_down ? "shutting down groups" : "restarting groups", own);

  std::exception_ptr first_error;
  for (const Lineage::Descendant& group : groups) {
    // A garbage collector frees a group at a different time on each rank.
    const auto holds = [word = " " + group.name + " "](const std::string& list) {
      return list.find(word) != std::string::npos;
    };
    if (std::ranges::count_if(names, holds) < group.communicator->world_size()) continue;
    try {
      const Health::Subscription abort =
          PassAbortTo(*group.communicator, group.communicator->rank());
      group.communicator->SetShutDown(shut_down);
    } catch (const Error&) {
      // The members of the other groups are waiting.
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace allfold
