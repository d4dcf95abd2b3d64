// The two ends of a connection prove to each other that they hold a key, without sending it.
//
//   gate:    challenge (its nonce)
//   dialler: response (its nonce, and an HMAC of both nonces)
//   gate:    proof (another HMAC of both), or denied
//
// The gate speaks first, so nothing is sent to a foreign service. The dialler proves first, so a
// stranger who connects gets nothing to test guesses against.
#ifndef ALLFOLD_CORE_BOOTSTRAP_HANDSHAKE_H_
#define ALLFOLD_CORE_BOOTSTRAP_HANDSHAKE_H_

#include <cstdint>
#include <list>
#include <string>
#include <utility>
#include <vector>

#include "core/bootstrap/link.h"

namespace allfold::bootstrap {

struct Credentials {
  std::string key;
  bool same_user = false;  // For a Unix socket whose key can be guessed.
};

// One attempt to get through a gate.
class Dial {
 public:
  enum class State : uint8_t {
    kPending,
    kOpen,
    kRefused,  // Nobody listens.
    kDenied,   // The keys or the users differ.
    kDropped,  // Anything else, which may pass.
  };

  Dial(const Endpoint& endpoint, Credentials credentials)
      : link_(endpoint), credentials_(std::move(credentials)) {}

  State Advance(const Poller& poller);

  Link& link() { return link_; }
  const Link& link() const { return link_; }

 private:
  State Answer(const Message& message);

  Link link_;
  Credentials credentials_;
  std::string nonces_;  // Empty until the challenge.
  State state_ = State::kPending;
};

// A listener that lets proven peers in and drops all else. Strangers can neither keep a peer out,
// nor hold more than a few descriptors, nor hold those for long.
class Gate {
 public:
  struct Arrival {
    Link link;
    Message greeting;  // The first message after the handshake.
  };

  Gate() = default;
  explicit Gate(Socket listener) : listener_(std::move(listener)) {}

  Endpoint endpoint() const { return listener_.local(); }
  bool is_open() const { return listener_.valid(); }

  void Watch(Poller& poller) const;
  // When Advance is due, if nothing that is watched stirs before.
  Clock::time_point next_timer() const;

  // Has room for `expected` handshakes at once, and for some strangers. Unless it is starved, it
  // has then read every letter that its kernel had when the poller looked.
  std::vector<Arrival> Advance(const Poller& poller, const Credentials& credentials,
                               size_t expected);

  // Whether connections wait for which there is no descriptor.
  bool starved() const { return starved_; }

  // How many connections have failed to prove the key.
  int denials() const { return denials_; }

  // Those that the last Advance read; see letters.h. Their seals are not checked.
  const std::vector<Message>& letters() const { return letters_; }

 private:
  struct Caller {
    Link link;
    std::string nonce;
    Clock::time_point since;
    bool proven = false;
  };

  void AcceptAll(const Credentials& credentials, size_t expected, std::vector<Arrival>& arrivals);
  // Returns whether the caller is still on its way in.
  bool Serve(Caller& caller, const Credentials& credentials, std::vector<Arrival>& arrivals);
  // Returns false if all callers are proven.
  bool MakeRoom();
  void Drop(std::list<Caller>::iterator caller);

  Socket listener_;
  std::list<Caller> callers_;  // Oldest first.
  bool starved_ = false;
  Clock::time_point starved_since_;
  int denials_ = 0;
  std::vector<Message> letters_;
};

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_HANDSHAKE_H_
