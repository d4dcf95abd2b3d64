// The last step of every way to make a channel: the first member welcomes the others.
#ifndef ALLFOLD_CORE_BOOTSTRAP_MEMBERSHIP_H_
#define ALLFOLD_CORE_BOOTSTRAP_MEMBERSHIP_H_

#include <string>
#include <vector>

#include "core/bootstrap/handshake.h"

namespace allfold::bootstrap {

// How the ranks of a channel can reach each other apart from it.
struct Directory {
  Gate gate;
  std::vector<Endpoint> addresses;  // Of each rank's gate.
  std::string key;                  // Known to the members alone.

  Credentials CredentialsFor(const std::string& purpose) const;

  // What the others send to a rank that they have regrouped without.
  std::string NoticeFor(int rank) const;
};

// One rank's share of a new channel.
struct Membership {
  int rank = 0;
  std::vector<int> members;  // Each rank's number before this channel was made.
  std::vector<Link> links;   // By rank: rank 0 has one to each other rank, and they have one to it.
  Directory directory;
};

struct Guest {
  int rank = 0;
  Link link;
  std::string address;  // Of its gate in the new channel.
};

// Opens a gate that is within reach of whoever can reach `endpoint`.
Gate OpenGateBeside(const Endpoint& endpoint);

// `guests` are in order, and their numbers are above `rank`.
Membership Welcome(int rank, std::vector<Guest> guests, Gate gate, const Credentials& credentials);

// The guest's side. `link` leads to `host`, who was dialled at `dialled`.
Membership Enter(int rank, int host, const Endpoint& dialled, const Message& welcome, Link link,
                 Gate gate, const Credentials& credentials);

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_MEMBERSHIP_H_
