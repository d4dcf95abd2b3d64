#include "core/backends/ucx/network.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <system_error>
#include <utility>

#include "core/base/blocked_signals.h"
#include "core/base/error.h"
#include "core/base/stopwatch.h"

namespace allfold::ucx {
namespace {

// How long the thread leaves UCX to a caller that has polled it.
constexpr auto kRest = std::chrono::milliseconds(10);

// Only a broken network card takes this long to give back what it was sending.
constexpr auto kLongestCancel = std::chrono::seconds(1);

// The process that has workers in its upper half, and how many in its lower.
std::atomic<uint64_t> workers = 0;

}  // namespace

// A forked child has UCX's record of its thread but not the thread, and would hand its descriptors
// to the parent's.
Network::Claim::Claim() {
  const uint64_t process = static_cast<uint64_t>(getpid()) << 32;
  uint64_t seen = workers;
  do {
    if (static_cast<uint32_t>(seen) == 0 || (seen ^ process) >> 32 == 0) continue;
    throw Error(
        ErrorCode::kUnsupported,
        "UCX cannot start in a process that was forked while its parent was using UCX; fork "
        "before joining, or start the process with spawn or exec");
  } while (!workers.compare_exchange_weak(seen, process + static_cast<uint32_t>(seen) + 1));
}

Network::Claim::~Claim() { --workers; }

Network::Network(const Api& api, int world_size, Listener& listener)
    : api_(api),
      listener_(listener),
      peers_(world_size, Peer{this}),
      context_(OpenContext(api)),
      worker_(nullptr, api.worker_destroy) {
  const BlockedSignals blocked;  // For the threads that UCX starts.
  const WorkerParams params;
  Worker* worker = nullptr;
  Check(api_, api_.worker_create(context_.get(), &params, &worker), "open its transports");
  worker_.reset(worker);
  Check(api_, api_.worker_get_efd(worker, &events_), "wait for events");

  const auto on_message = [](void* self, const void* header, size_t header_bytes, void* data,
                             size_t bytes, const uint64_t* attributes) {
    const auto& network = *static_cast<Network*>(self);
    if (network.halted_ || header_bytes != sizeof(Label) || (*attributes & kRendezvous) != 0) {
      return kOk;
    }
    Label label;
    std::memcpy(&label, header, sizeof(label));
    network.listener_.OnArrival(label, {static_cast<const std::byte*>(data), bytes},
                                network.reader_);
    return kOk;
  };
  const HandlerParams handler = {.on_message = on_message, .argument = this};
  Check(api_, api_.worker_set_am_recv_handler(worker, &handler), "receive messages");
}

Network::~Network() {
  Halt();
  if (thread_.joinable()) thread_.join();
  worker_.reset();  // It may still call back.
}

std::string Network::OwnAddress() const {
  Address* address = nullptr;
  size_t bytes = 0;
  Check(api_, api_.worker_get_address(worker_.get(), &address, &bytes), "give its address");
  std::string copy(reinterpret_cast<const char*>(address), bytes);
  api_.worker_release_address(worker_.get(), address);
  return copy;
}

void Network::Begin(const std::vector<std::string>& addresses) {
  const BlockedSignals blocked;
  const auto on_error = [](void* peer, Endpoint* /*endpoint*/, Status status) {
    const Network& network = *static_cast<Peer*>(peer)->network;
    const auto rank = static_cast<int>(static_cast<Peer*>(peer) - network.peers_.data());
    if (!network.halted_) network.listener_.OnBroken(rank, network.api_.status_string(status));
  };
  for (size_t rank = 0; rank < peers_.size(); ++rank) {
    if (addresses[rank].empty()) continue;
    const EndpointParams params = {
        .address = reinterpret_cast<const Address*>(addresses[rank].data()),
        .on_error = on_error,
        .argument = &peers_[rank]};
    Check(api_, api_.ep_create(worker_.get(), &params, &peers_[rank].endpoint),
          "reach rank " + std::to_string(rank));
  }
  try {
    thread_ = std::thread([this] { Serve(); });
  } catch (const std::system_error& error) {
    throw SystemError("starting the thread that serves UCX", error.code().value());
  }
  pthread_setname_np(thread_.native_handle(), "allfold-ucx");
}

void Network::Send(int peer, const Label& label, std::span<const std::byte> data) {
  const std::scoped_lock lock(mutex_);
  if (halted_) return;
  Sending& sending =
      spare_ != nullptr ? *std::exchange(spare_, spare_->next_spare) : sendings_.emplace_back();
  sending = {.network = this, .peer = peer, .label = label};
  ++under_way_;
  const auto on_done = [](void* request, Status status, void* argument) {
    auto& done = *static_cast<Sending*>(argument);
    done.network->api_.request_free(request);
    done.network->Finish(done, status);
  };
  // The receiver always has room, so a rendezvous would only add a round trip.
  const RequestParams params = {.mask = RequestParams::kCallback | RequestParams::kArgument |
                                        RequestParams::kFlags | RequestParams::kMemoryType,
                                .flags = RequestParams::kSendEagerly,
                                .on_done = on_done,
                                .argument = &sending};
  const Status status = StatusOf(api_.am_send_nbx(
      peers_[peer].endpoint, 0, &sending.label, sizeof(Label), data.data(), data.size(), &params));
  if (status == kInProgress) {
    StopWatching();
  } else {
    Finish(sending, status);
  }
}

void Network::Finish(Sending& sending, Status status) {
  if (!halted_) {
    if (status != kOk) listener_.OnBroken(sending.peer, api_.status_string(status));
    listener_.OnSent(sending.peer, sending.label, status != kOk);
  }
  --under_way_;
  sending.next_spare = std::exchange(spare_, &sending);
}

void Network::Poll(Reader* reader) {
  if (has_sleepers()) return;
  polled_.store(true, std::memory_order_relaxed);
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || halted_) return;
  StopWatching();
  reader_ = reader;
  api_.worker_progress(worker_.get());
  reader_ = nullptr;
}

void Network::Halt() noexcept {
  const std::scoped_lock lock(mutex_);
  if (halted_.exchange(true)) return;
  StopWatching();
  bell_.Ring();
  // All are closed before the worker is polled again, so it starts nothing more.
  const RequestParams params = {.mask = RequestParams::kFlags,
                                .flags = RequestParams::kCloseByForce};
  for (const Peer& peer : peers_) {
    if (peer.endpoint == nullptr) continue;
    void* const result = api_.ep_close_nbx(peer.endpoint, &params);
    if (StatusOf(result) == kInProgress) api_.request_free(result);
  }
  Stopwatch stopwatch(kRest);
  while (under_way_ != 0 && stopwatch.Elapsed() < kLongestCancel) {
    api_.worker_progress(worker_.get());
  }
}

// UCX's promise to signal its descriptor holds only until someone else gives it work or polls it.
void Network::StopWatching() {
  if (std::exchange(watching_, false)) api_.worker_signal(worker_.get());
}

void Network::Serve() {
  while (true) {
    if (!has_sleepers() && polled_.exchange(false)) {
      const uint32_t ticket = bell_.Arm();
      if (!has_sleepers() && !halted_) bell_.Sleep(ticket, kRest);
      continue;
    }
    std::unique_lock lock(mutex_);
    if (halted_) return;
    watching_ = false;
    if (api_.worker_progress(worker_.get()) != 0) continue;
    const Status status = api_.worker_arm(worker_.get());
    if (status == kBusy) continue;
    watching_ = true;
    lock.unlock();
    pollfd events = {.fd = events_, .events = POLLIN, .revents = 0};
    poll(&events, 1, status == kOk ? -1 : 1);  // What cannot signal must be polled.
  }
}

}  // namespace allfold::ucx
