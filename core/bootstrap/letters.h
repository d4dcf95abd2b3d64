// A letter is one sealed message, left at a rank's gate with no handshake. The receiver's kernel
// keeps it, so it reaches a rank that is stopped, and its sender may be gone before it is read.
#ifndef ALLFOLD_CORE_BOOTSTRAP_LETTERS_H_
#define ALLFOLD_CORE_BOOTSTRAP_LETTERS_H_

#include <deque>
#include <list>
#include <optional>
#include <string>

#include "core/base/stopwatch.h"
#include "core/bootstrap/handshake.h"
#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {

// How long the network has to deliver one. It allows for a connection's first packet being lost.
inline constexpr std::chrono::seconds kTimeToDeliver(2);

// The credentials are those of the receiver's gate.
Frame Seal(const Message& message, const Credentials& credentials);
std::optional<Message> Unseal(const Message& letter, const Credentials& credentials);

// Sends each letter until the receiver's kernel has it, it is refused, or its time is up. It uses a
// few descriptors however many letters there are.
class Outbox {
 public:
  void Add(const Endpoint& address, Frame letter) {
    waiting_.push_back({address, std::move(letter)});
  }
  bool empty() const { return waiting_.empty() && sending_.empty(); }

  Clock::time_point next_timer() const;
  // If there is no descriptor for any letter, this gives them up and throws.
  void Advance();

 private:
  struct Letter {
    Endpoint address;
    Frame frame;
  };
  struct Attempt {
    Letter letter;
    Link link;
    Stopwatch stopwatch{kSlice};
  };

  // Returns whether the attempt is over.
  static bool Follow(Attempt& attempt);

  std::deque<Letter> waiting_;
  std::list<Attempt> sending_;
};

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_LETTERS_H_
