// The last step of a join: rank 0 welcomes the others, and tells each how its connection looks from
// the other end. That shows a rank whether an address was translated, and where it must listen.
#ifndef ALLFOLD_CORE_BOOTSTRAP_MEMBERSHIP_H_
#define ALLFOLD_CORE_BOOTSTRAP_MEMBERSHIP_H_

#include <map>
#include <string>
#include <vector>

#include "core/bootstrap/directory.h"

namespace allfold::bootstrap {

// One rank's share of a join.
struct Membership {
  int rank = 0;
  int size = 0;
  std::map<int, Link>
      links;        // By rank: rank 0 has one to each other rank, and they have one to it.
  std::string key;  // Known to the members alone.
  Bearings bearings;
};

struct Guest {
  int rank = 0;
  Link link;
};

// Rank 0's side. `guests` are all the other ranks, who came to `listener`.
Membership Welcome(std::vector<Guest> guests, const Endpoint& listener,
                   const Credentials& credentials);

// The others' side. It takes the link unless it throws.
Membership Enter(int rank, int size, const Message& welcome, Link& link,
                 const Credentials& credentials);

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_MEMBERSHIP_H_
