#include "core/backends/ucx/links.h"

#include <sched.h>

#include <cstring>
#include <new>
#include <string>

#include "core/bootstrap/crypto.h"
#include "core/config/agreement.h"
#include "core/routing/placement.h"

namespace allfold::ucx {
namespace {

constexpr size_t kUnreportedSlots = 3;

// A peer's death or failure breaks its connections too, and the control plane knows which it was.
constexpr auto kTimeForNews = std::chrono::seconds(2);

// Only a peer that is stopped or cut off takes this long.
constexpr auto kLongestLinger = std::chrono::seconds(1);

struct Introduction {
  cpu_set_t cpus;
  Identity kernel;
  uint64_t key;
};

Introduction Introduce() {
  Introduction own = {.cpus = {}, .kernel = FindKernel(), .key = 0};
  if (sched_getaffinity(0, sizeof(own.cpus), &own.cpus) != 0) {
    // The machine has more CPUs than the set can hold.
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) CPU_SET(cpu, &own.cpus);
  }
  bootstrap::RandomBytes(sizeof(own.key)).copy(reinterpret_cast<char*>(&own.key), sizeof(own.key));
  return own;
}

// Ranks compete for the cores under one kernel, whatever their host_id.
bool HasCoreForEach(const std::vector<Introduction>& ranks, const Identity& kernel) {
  cpu_set_t all{};
  int count = 0;
  for (const Introduction& rank : ranks) {
    if (rank.kernel != kernel) continue;
    CPU_OR(&all, &all, &rank.cpus);
    ++count;
  }
  return count <= CPU_COUNT(&all);
}

void Store(const Signature& signature, Algorithm algorithm, std::span<const std::byte> data,
           std::byte* place, bool with_data = true) {
  new (place) Parcel{signature, static_cast<uint32_t>(data.size()), algorithm};
  if (with_data && !data.empty()) std::memcpy(place + sizeof(Parcel), data.data(), data.size());
}

}  // namespace

Links::Links(const BackendContext& context, const Api& api)
    : rank_(context.channel.rank()),
      size_(context.channel.size()),
      inboxes_(context),
      streams_(static_cast<size_t>(size_) * kLaneCount),
      remotes_(size_) {
  const auto ranks = context.channel.AllGatherValue("UCX back end", Introduce());
  spin_ = HasCoreForEach(ranks, ranks[rank_].kernel);
  key_ = ranks[0].key;
  Connect(context.channel, api);
}

void Links::Connect(bootstrap::Channel& channel, const Api& api) {
  const auto together = [&](const char* topic, const auto& step) {
    std::optional<Error> problem;
    std::string result;
    try {
      result = step();
    } catch (const Error& error) {
      problem = error;
    }
    return GatherOrThrow(channel, topic, problem, result);
  };
  std::vector<std::string> addresses = together("starting UCX", [&] {
    for (int peer = 0; peer < size_ && !network_; ++peer) {
      if (!inboxes_.IsNear(peer))
        network_ = std::make_unique<Network>(api, size_, static_cast<Listener&>(*this));
    }
    return network_ ? network_->OwnAddress() : "";
  });
  for (int peer = 0; peer < size_; ++peer) {
    if (inboxes_.IsNear(peer)) addresses[peer].clear();
  }
  together("connecting through UCX", [&] {
    if (network_) network_->Begin(addresses);
    return "";
  });
}

bool Links::HasRoom(int peer, Lane lane, size_t bytes) const {
  const Ring ring = inboxes_.RingOf(lane);
  const uint64_t released = Own(peer, lane).released.load(std::memory_order_acquire);
  return ring.End(StreamOf(peer, lane).sent, bytes) - released <= ring.bytes() &&
         remotes_[peer].breakage == nullptr;
}

void Links::Write(int peer, Lane lane, const Signature& signature, Algorithm algorithm,
                  std::span<const std::byte> data) {
  Stream& stream = StreamOf(peer, lane);
  const uint64_t position = stream.sent;
  stream.sent = inboxes_.RingOf(lane).Next(position, data.size());
  stream.reported = stream.read;
  if (inboxes_.IsNear(peer)) {
    Store(signature, algorithm, data, inboxes_.At(peer, rank_, lane, position));
    Counters& counters = inboxes_.CountersOf(peer, rank_, lane);
    counters.released.store(stream.read, std::memory_order_release);
    counters.written.store(stream.sent, std::memory_order_release);
    inboxes_.Bell(peer, lane).Ring();
    return;
  }
  Label label = LabelOf(Label::Kind::kParcel, lane);
  label.position = position;
  label.released = stream.read;
  label.signature = signature;
  label.algorithm = static_cast<uint16_t>(algorithm);
  ++stream.unsettled;
  ++remotes_[peer].parcels_sent;
  network_->Send(peer, label, data);
}

const Parcel* Links::Front(int peer, Lane lane) const {
  const uint64_t read = StreamOf(peer, lane).read;
  if (Own(peer, lane).written.load(std::memory_order_acquire) == read) return nullptr;
  return reinterpret_cast<const Parcel*>(inboxes_.At(rank_, peer, lane, read));
}

void Links::Release(int peer, Lane lane) {
  const Ring ring = inboxes_.RingOf(lane);
  Stream& stream = StreamOf(peer, lane);
  stream.read = ring.Next(stream.read, Front(peer, lane)->bytes);
  if (stream.read - stream.reported < kUnreportedSlots * ring.slot_bytes) return;
  stream.reported = stream.read;
  if (inboxes_.IsNear(peer)) {
    inboxes_.CountersOf(peer, rank_, lane).released.store(stream.read, std::memory_order_release);
    inboxes_.Bell(peer, lane).Ring();
  } else if (!HasLeft(peer)) {
    Label label = LabelOf(Label::Kind::kCredit, lane);
    label.released = stream.read;
    network_->Send(peer, label);
  }
}

void Links::CheckConnection(int peer) const {
  const Remote& remote = remotes_[peer];
  const char* const reason = remote.breakage;
  if (reason == nullptr || Clock::now() - remote.broken_at < kTimeForNews) return;
  throw Error(connected_ ? ErrorCode::kPeerLost : ErrorCode::kNetwork,
              "rank " + std::to_string(peer) + " is out of the reach of rank " +
                  std::to_string(rank_) + " through UCX (" + reason + ")" + kNetworkRemedy,
              connected_ ? peer : kNoRank);
}

void Links::Sleep(Lane lane, uint32_t ticket, std::optional<std::chrono::nanoseconds> limit) {
  if (network_) network_->AddSleeper();
  inboxes_.Bell(rank_, lane).Sleep(ticket, limit);
  if (network_) network_->RemoveSleeper();
}

void Links::Halt() noexcept {
  halted_ = true;
  if (network_) network_->Halt();
}

template <typename Done>
bool Links::Linger(Lane lane, const Done& done) {
  const Clock::time_point end = linger_until_.value_or(Clock::now() + kLongestLinger);
  linger_until_ = end;
  for (int peer = 0; peer < size_;) {
    const uint32_t ticket = Arm(lane);
    if (inboxes_.IsNear(peer) || done(peer)) {
      ++peer;
      continue;
    }
    const Clock::duration rest = end - Clock::now();
    if (halted_ || rest.count() <= 0) return false;
    Sleep(lane, ticket, rest);
  }
  return true;
}

void Links::SettleMessages() noexcept {
  if (!Linger(Lane::kUserMessages, [this](int peer) { return !IsSendingMessages(peer); })) Halt();
}

void Links::Leave() noexcept {
  for (int peer = 0; peer < size_; ++peer) {
    if (inboxes_.IsNear(peer)) {
      inboxes_.CountersOf(peer, rank_, Lane::kRounds).left = true;
      WakeAll(peer);
    } else if (!HasLeft(peer)) {
      Label label = LabelOf(Label::Kind::kFarewell, Lane::kRounds);
      label.position = remotes_[peer].parcels_sent;
      network_->Send(peer, label);
    }
  }
  Linger(Lane::kRounds, [this](int peer) {
    return remotes_[peer].has_received_all || HasLeft(peer) || remotes_[peer].breakage != nullptr;
  });
}

void Links::OnArrival(const Label& label, std::span<const std::byte> data,
                      Reader* reader) noexcept {
  if (label.key != key_ || label.source >= remotes_.size() || label.lane >= kLaneCount) return;
  const auto peer = static_cast<int>(label.source);
  const auto lane = static_cast<Lane>(label.lane);
  if (inboxes_.IsNear(peer)) return;
  Remote& remote = remotes_[peer];
  std::atomic<uint64_t>& released = Own(peer, lane).released;
  if (label.released > released) released = label.released;
  switch (label.kind) {
    case Label::Kind::kParcel:
      Accept(label, data, reader);
      break;
    case Label::Kind::kCredit:
      break;
    case Label::Kind::kFarewell:
      remote.parcels_in_all = label.position;
      break;
    case Label::Kind::kReceipt:
      remote.has_received_all = true;
      break;
  }
  if (remote.parcels_in_all == remote.parcels_arrived && !HasLeft(peer)) {
    Own(peer, Lane::kRounds).left = true;
    network_->Send(peer, LabelOf(Label::Kind::kReceipt, Lane::kRounds));
    WakeAll(rank_);
  }
  Wake(lane);
}

void Links::Accept(const Label& label, std::span<const std::byte> data, Reader* reader) {
  const auto peer = static_cast<int>(label.source);
  const auto lane = static_cast<Lane>(label.lane);
  const Ring ring = inboxes_.RingOf(lane);
  std::atomic<uint64_t>& written = Own(peer, lane).written;
  if (data.size() > ring.capacity() || label.position % kLineBytes != 0 ||
      label.position - written >= ring.bytes() ||
      label.position % ring.bytes() + ring.slot_bytes > ring.bytes()) {
    return OnBroken(peer, "a malformed message");
  }
  const bool used = reader != nullptr && lane == Lane::kRounds &&
                    label.position == StreamOf(peer, lane).read && reader->Read(label, data);
  Store(label.signature, static_cast<Algorithm>(label.algorithm), data,
        inboxes_.At(rank_, peer, lane, label.position), !used);
  ++remotes_[peer].parcels_arrived;
  std::map<uint64_t, uint64_t>& early = StreamOf(peer, lane).early;
  uint64_t next = ring.Next(label.position, data.size());
  if (label.position != written) {
    early.emplace(label.position, next);
    return;
  }
  while (const auto joined = early.extract(next)) next = joined.mapped();
  written = next;
}

void Links::OnSent(int peer, const Label& label, bool lost) noexcept {
  if (label.kind != Label::Kind::kParcel) return;
  const auto lane = static_cast<Lane>(label.lane);
  Stream& stream = StreamOf(peer, lane);
  if (lost) stream.lost = true;
  if (--stream.unsettled == 0) Wake(lane);
}

void Links::OnBroken(int peer, const char* reason) noexcept {
  Remote& remote = remotes_[peer];
  if (remote.breakage != nullptr) return;
  remote.broken_at = Clock::now();
  remote.breakage = reason;
  WakeAll(rank_);
}

Label Links::LabelOf(Label::Kind kind, Lane lane) const {
  return {.key = key_,
          .source = static_cast<uint32_t>(rank_),
          .kind = kind,
          .lane = static_cast<uint8_t>(lane)};
}

void Links::WakeAll(int owner) {
  inboxes_.Bell(owner, Lane::kRounds).Ring();
  inboxes_.Bell(owner, Lane::kUserMessages).Ring();
}

}  // namespace allfold::ucx
