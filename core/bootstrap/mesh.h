// One rank's links to the other ranks of a channel. There is at most one for each pair, so messages
// between two ranks keep their order. Either end may dial it, since NAT may let only one through.
//
// A rank is `gone` after its goodbye, or a refusal at an address that is its own. A link that
// breaks proves nothing, as a proxy may have dropped it. A firewall can refuse too, so a rank is
// only `surely_gone` if the refusal is from this machine, from one that answered before, or follows
// the closing of the rank's link.
#ifndef ALLFOLD_CORE_BOOTSTRAP_MESH_H_
#define ALLFOLD_CORE_BOOTSTRAP_MESH_H_

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "core/bootstrap/directory.h"
#include "core/bootstrap/letters.h"

namespace allfold::bootstrap {

// Never blocks but in Close, and is not thread-safe.
class Mesh {
 public:
  struct Event {
    enum class Type : uint8_t {
      kMessage,
      kLetter,    // From a rank that is not named.
      kLost,      // The link ended without a goodbye.
      kDeclined,  // A second-hand link ended with a goodbye to the other channel.
      kGarbled,   // It was ended for a malformed frame.
    };
    Type type;
    int rank = kNoRank;
    Message message{};
  };

  // With `second_hand`, the links served another channel, and all before each kPeer belongs to
  // that.
  Mesh(int rank, int size, std::map<int, Link> links, bool second_hand);

  // Until then there are only the first links.
  void Open(Directory directory, Gate gate);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(fates_.size()); }
  bool is_open() const { return gate_.is_open(); }
  const Directory& directory() const { return directory_; }

  bool linked(int rank) const;
  bool left(int rank) const { return fates_[rank].left; }  // It said goodbye.
  bool gone(int rank) const { return left(rank) || fates_[rank].refused; }
  bool surely_gone(int rank) const;
  bool cut_off(int rank) const { return fates_[rank].cut_off; }  // Its end closed, unannounced.
  bool delivered(int rank) const;  // Whether nothing is on its way over the link.
  std::optional<int> Backlogged() const;

  // Dials, after `delay`, unless there is a link by then. It tries a few times after the last call.
  void Want(int rank, Clock::duration delay = {});
  // How long to leave the dialling to a higher rank.
  Clock::duration TimeToBeDialled(int rank) const;
  // What refused a while ago may have been a firewall that has opened since.
  void ForgetRefusals();
  // Gives up a dial that hangs.
  void Forget(int rank);

  // Without a link, this drops the message.
  void Send(int rank, const Frame& frame);
  void Send(int rank, const Message& message) { Send(rank, MakeFrame(message)); }
  // Sends on every link, and on each that is made later.
  void Proclaim(const Message& message);
  // Sends a letter.
  void Post(int rank, const Message& message);
  bool posting() const { return !outbox_.empty(); }

  // Returns when Advance is due, if nothing that is watched stirs before.
  Clock::time_point Watch(Poller& poller) const;
  // Messages come first, then losses, then letters. It reads nothing behind a kSuccession.
  std::vector<Event> Advance(const Poller& poller);
  // Why the last Advance could not make or accept a connection, if it lacked the means.
  const std::optional<Error>& shortage() const { return shortage_; }
  // Whether it read every letter that had come.
  bool has_read_all() const { return !gate_.starved(); }

  // Gives a link up, for another channel.
  Link Take(int rank);

  // Delivers the letters and the goodbye. Waits for the peers' kernels only, and a second at most.
  void Close(const Message& goodbye);

 private:
  struct Fate {
    bool left = false;
    bool refused = false;
    bool cut_off = false;
  };
  struct Connection {
    Link link;
    bool second_hand = false;
    bool declined = false;
  };
  struct Wish {
    std::optional<Dial> dial;
    bool greeted = false;  // The other end may now count the dial as a link.
    int tries_left = 0;
    Clock::time_point next_try;
    Clock::duration pause{};
  };

  // Returns whether the link goes on.
  bool Read(int rank, Connection& connection, std::vector<Event>& events);
  // Returns whether the wish remains.
  bool Pursue(int rank, Wish& wish, const Poller& poller);
  void Admit(Gate::Arrival& arrival);
  void Adopt(int rank, Link link);
  template <typename Work>
  void NotingShortage(Work work);

  const int rank_;
  std::vector<Fate> fates_;
  std::map<int, Connection> links_;
  std::map<int, Wish> wishes_;
  std::vector<Frame> proclaimed_;
  Directory directory_;
  Credentials credentials_;
  Gate gate_;
  Outbox outbox_;
  std::optional<Error> shortage_;
};

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_MESH_H_
