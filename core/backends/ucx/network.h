// A rank's UCX worker, its endpoints, and the thread that keeps them going.
//
// UCX moves nothing unless it is polled. A caller that spins polls it. Whenever none has for a
// moment, or one sleeps, the thread takes over and sleeps on UCX's descriptor. So what was sent
// arrives whatever the two applications do next, and an idle rank never wakes.
#ifndef ALLFOLD_CORE_BACKENDS_UCX_NETWORK_H_
#define ALLFOLD_CORE_BACKENDS_UCX_NETWORK_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "core/backends/host/doorbell.h"
#include "core/backends/ucx/library.h"
#include "kernels/signature.h"

namespace allfold::ucx {

// The header of every message. Network gives it no meaning.
struct Label {
  enum class Kind : uint8_t { kParcel, kCredit, kFarewell, kReceipt };

  uint64_t key = 0;
  uint64_t position = 0;
  uint64_t released = 0;
  Signature signature{};
  uint32_t source = 0;
  Kind kind = Kind::kParcel;
  uint8_t lane = 0;
  uint16_t algorithm = 0;
};

// A caller that is waiting for a message, and can use its data where UCX has put it.
class Reader {
 public:
  // Returns whether it has done with the data, which may have any alignment.
  virtual bool Read(const Label& label, std::span<const std::byte> data) noexcept = 0;

 protected:
  ~Reader() = default;
};

// Thread-safe, once it has begun. Messages may overtake each other.
class Network {
 public:
  // Called one at a time, on any thread, and never after Halt. They may call Send.
  class Listener {
   public:
    virtual ~Listener() = default;

    // `reader` is that of the Poll that this runs in, or null.
    virtual void OnArrival(const Label& label, std::span<const std::byte> data,
                           Reader* reader) noexcept = 0;
    // Once for each Send: its data is no longer needed. If it is `lost`, OnBroken came first.
    virtual void OnSent(int peer, const Label& label, bool lost) noexcept = 0;
    virtual void OnBroken(int peer, const char* reason) noexcept = 0;  // `reason` is static.
  };

  Network(const Api& api, int world_size, Listener& listener);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();  // Drops what is under way.

  std::string OwnAddress() const;

  // Connects to each peer whose address is not empty, without waiting, and starts the thread.
  void Begin(const std::vector<std::string>& addresses);

  void Send(int peer, const Label& label, std::span<const std::byte> data = {});

  // Does nothing while the thread is working for a sleeper.
  void Poll(Reader* reader);
  bool has_sleepers() const { return sleepers_.load() != 0; }

  // Around a sleep that a message is to end.
  void AddSleeper() {
    ++sleepers_;
    bell_.Ring();
  }
  void RemoveSleeper() { --sleepers_; }

  // Closes the connections and cancels the sends. Once this returns nothing moves, and no data of
  // a Send is read, not even by a network card. It waits for UCX, and for no peer.
  void Halt() noexcept;

 private:
  // Of this process to UCX's state, while it has a worker.
  struct Claim {
    Claim();
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim();
  };
  struct Peer {
    Network* network = nullptr;
    Endpoint* endpoint = nullptr;
  };
  // UCX reads the label until the message has gone.
  struct Sending {
    Network* network = nullptr;
    Sending* next_spare = nullptr;
    int peer = 0;
    Label label{};
  };

  void Serve();
  void StopWatching();
  void Finish(Sending& sending, Status status);

  const Claim claim_;
  const Api api_;
  Listener& listener_;
  std::vector<Peer> peers_;
  std::deque<Sending> sendings_;
  Sending* spare_ = nullptr;
  int under_way_ = 0;  // The sendings that are not spare.
  ContextPointer context_;
  std::unique_ptr<Worker, void (*)(Worker*)> worker_;
  int events_ = -1;  // The worker's descriptor.

  std::recursive_mutex mutex_;  // For the worker, and all the above.
  Reader* reader_ = nullptr;
  bool watching_ = false;  // Whether the thread sleeps on `events_`.
  std::atomic<bool> halted_ = false;
  std::atomic<bool> polled_ = false;  // By a caller, since the thread last looked.
  std::atomic<int> sleepers_ = 0;
  host::Doorbell bell_{};  // Ends the thread's rest.
  std::thread thread_;
};

}  // namespace allfold::ucx

#endif  // ALLFOLD_CORE_BACKENDS_UCX_NETWORK_H_
