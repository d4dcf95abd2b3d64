// How the ranks of a channel reach each other without rank 0. Each listens at a gate of its own, on
// no more interfaces than the job uses. A directory is one rank's view: the same gate may have
// another address from another machine.
#ifndef ALLFOLD_CORE_BOOTSTRAP_DIRECTORY_H_
#define ALLFOLD_CORE_BOOTSTRAP_DIRECTORY_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/bootstrap/handshake.h"

namespace allfold::bootstrap {

struct Contact {
  Endpoint address;
  uint64_t process = 0;  // The same for threads of one process.
  bool direct = false;   // Both ranks joined over one network, and no address was translated.
  bool proven = false;   // The rank has answered at this host.

  // Whether a refusal at the address comes from the rank's own machine.
  bool sure() const { return direct || proven; }
};

struct Directory {
  std::vector<Contact> contacts;  // By rank.
  std::string key;                // Known to the job alone.
  Endpoint home;                  // Where this rank listens, with the port at which the job joined.

  // Each gate has its own, so that no rank can be taken for another that had its port before.
  Credentials CredentialsOf(int rank) const;

  // A gate for this rank, in this channel or in one that is made from it.
  Gate OpenGate() const;

  // The directory of `members`, whose new gates are at `addresses`, as each sees its own. `purpose`
  // differs for each such channel.
  Directory Descend(const std::string& purpose, const std::vector<int>& members,
                    const std::vector<std::string>& addresses) const;
};

// What a join showed one rank of the network.
struct Bearings {
  Endpoint home;
  Endpoint way;              // To the machine of rank 0.
  bool translated = false;   // Whether NAT or a proxy lies on that way.
  bool beside_host = false;  // Whether this rank is on that machine.
};

// What a rank tells the others of itself, and what it makes of all that they told.
std::string MakeCard(const Bearings& bearings, const Gate& gate);
std::vector<Contact> ReadCards(const std::vector<std::string>& cards, const Bearings& bearings);

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_DIRECTORY_H_
