// Carries parcels from each rank to each other, in order on each lane: to a neighbour through
// shared memory, and to the rest through UCX.
//
// A rank sends only what the peer's ring has room for, so whatever arrives can be put away at once,
// and memory does not grow with a message. The receiver says what it has released in each parcel
// that it sends back, and else once that comes to three slots. With one slot lost at the ring's
// end, a sender can so always be four parcels ahead of its receiver.
#ifndef ALLFOLD_CORE_BACKENDS_UCX_LINKS_H_
#define ALLFOLD_CORE_BACKENDS_UCX_LINKS_H_

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/backends/backend.h"
#include "core/backends/ucx/inbox.h"
#include "core/backends/ucx/network.h"

namespace allfold::ucx {

// A rank may finish its last call and exit without a word. For this long, the news of that does not
// fail a wait for data that may still be on its way.
inline constexpr std::chrono::nanoseconds kTimeInFlight = std::chrono::milliseconds(100);

// One thread at a time uses a lane. Nothing blocks but Sleep and the last three.
class Links final : private Network::Listener {
 public:
  // Collective. Throws on every rank alike. The connections are still being made when it returns.
  Links(const BackendContext& context, const Api& api);

  const Inboxes& inboxes() const { return inboxes_; }
  size_t capacity(Lane lane) const { return inboxes_.RingOf(lane).capacity(); }

  // Room for one parcel's data, which is this rank's ring to itself.
  std::byte* scratch() const { return inboxes_.At(rank_, rank_, Lane::kRounds, 0); }

  // Write needs HasRoom, and may use `data` until IsSettled or Halt. A lane on which a parcel was
  // lost never settles, and CheckConnection says why.
  bool HasRoom(int peer, Lane lane, size_t bytes) const;
  void Write(int peer, Lane lane, const Signature& signature, Algorithm algorithm,
             std::span<const std::byte> data);
  bool IsSettled(int peer, Lane lane) const {
    const Stream& stream = StreamOf(peer, lane);
    return stream.unsettled == 0 && !stream.lost;
  }

  // Whether UCX has yet to say how a parcel on a lane of messages fared.
  bool IsSendingMessages(int peer) const {
    return StreamOf(peer, Lane::kUserMessages).unsettled != 0 ||
           StreamOf(peer, Lane::kCollectiveMessages).unsettled != 0;
  }

  // The oldest parcel that has not been released, or null.
  const Parcel* Front(int peer, Lane lane) const;
  void Release(int peer, Lane lane);

  // Whether the peer has called Leave, and all that it wrote has arrived.
  bool HasLeft(int peer) const { return Own(peer, Lane::kRounds).left; }

  // For a peer that is being waited for. Throws if the connection broke a while ago, and so the
  // control plane has had its chance to say why.
  void CheckConnection(int peer) const;

  // Until this call, a broken connection is the network's fault and not the peer's.
  void NoteConnected() { connected_ = true; }

  bool spins() const { return spin_; }

  // Whether a wait should Poll for a while before it sleeps. Thread-safe, as are the next five.
  bool ShouldSpin() const { return spin_ && !(network_ && network_->has_sleepers()); }
  // The lane of rounds' thread may give a `reader`, which is shown each parcel that comes to the
  // front of that lane meanwhile. If it has done with the data, the parcel is stored without it.
  void Poll(Reader* reader = nullptr) {
    if (spin_ && network_) network_->Poll(reader);
  }

  // Sleep returns once something has happened on the lane since Arm, and perhaps sooner.
  uint32_t Arm(Lane lane) { return inboxes_.Bell(rank_, lane).Arm(); }
  void Sleep(Lane lane, uint32_t ticket, std::optional<std::chrono::nanoseconds> limit);
  void Wake(Lane lane) { inboxes_.Bell(rank_, lane).Ring(); }

  // Gives up the network for good.
  void Halt() noexcept;

  // These two are a rank's last calls, and share one short time limit.
  // Waits until no message is being sent, and else halts.
  void SettleMessages() noexcept;

  // Tells the peers that nothing more will come, and waits until their threads have received the
  // rest. Closing a connection earlier could lose it.
  void Leave() noexcept;

 private:
  using Clock = std::chrono::steady_clock;

  struct alignas(kLineBytes) Stream {
    uint64_t sent = 0;  // These three are positions.
    uint64_t read = 0;
    uint64_t reported = 0;
    std::atomic<int> unsettled = 0;
    std::atomic<bool> lost = false;      // Set before that falls.
    std::map<uint64_t, uint64_t> early;  // The listener's: the extents of parcels that overtook.
  };

  struct Remote {
    std::atomic<uint64_t> parcels_sent = 0;
    uint64_t parcels_arrived = 0;  // These two are the listener's.
    std::optional<uint64_t> parcels_in_all;
    std::atomic<bool> has_received_all = false;
    std::atomic<const char*> breakage = nullptr;
    Clock::time_point broken_at;  // Set before that.
  };

  void OnArrival(const Label& label, std::span<const std::byte> data,
                 Reader* reader) noexcept override;
  void OnSent(int peer, const Label& label, bool lost) noexcept override;
  void OnBroken(int peer, const char* reason) noexcept override;

  void Connect(bootstrap::Channel& channel, const Api& api);
  void Accept(const Label& label, std::span<const std::byte> data, Reader* reader);
  Label LabelOf(Label::Kind kind, Lane lane) const;
  void WakeAll(int owner);
  template <typename Done>
  bool Linger(Lane lane, const Done& done);

  Stream& StreamOf(int peer, Lane lane) const {
    return streams_[peer * kLaneCount + static_cast<int>(lane)];
  }
  Counters& Own(int peer, Lane lane) const { return inboxes_.CountersOf(rank_, peer, lane); }

  const int rank_;
  const int size_;
  Inboxes inboxes_;
  bool spin_ = false;  // Whether every rank under this kernel can have a core of its own.
  uint64_t key_ = 0;   // Tells this communicator's messages from strays. It is no secret.
  bool connected_ = false;
  std::atomic<bool> halted_ = false;
  std::optional<Clock::time_point> linger_until_;
  mutable std::vector<Stream> streams_;
  std::vector<Remote> remotes_;
  std::unique_ptr<Network> network_;  // Null if all peers are near.
};

}  // namespace allfold::ucx

#endif  // ALLFOLD_CORE_BACKENDS_UCX_LINKS_H_
