#include "core/bootstrap/membership.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/bootstrap/crypto.h"
#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {
namespace {

std::string KeyOf(const Credentials& credentials, std::string_view nonce) {
  return Hmac(credentials.key, "channel" + std::string(nonce));
}

bool SamePlace(const Endpoint& left, const Endpoint& right) {
  return left.bare_host() == right.bare_host() && left.port() == right.port();
}

// Whether no one address of rank 0's machine serves all ranks. Its loopback addresses count as one.
bool CameToSeveralAddresses(const std::vector<Guest>& guests) {
  std::set<std::string> hosts;
  for (const Guest& guest : guests) {
    const Endpoint local = guest.link.socket().local();
    hosts.insert(!local.is_tcp() || local.is_loopback() ? "" : local.host());
  }
  return hosts.size() > 1;
}

}  // namespace

Membership Welcome(std::vector<Guest> guests, const Endpoint& listener,
                   const Credentials& credentials) {
  const std::string nonce = RandomBytes(32);
  const bool several = CameToSeveralAddresses(guests);
  // A rank that is alone needs no port.
  const Endpoint used =
      guests.empty() ? Endpoint::Abstract(nonce) : guests[0].link.socket().local();
  Membership made{
      .size = static_cast<int>(guests.size()) + 1,
      .links = {},
      .key = KeyOf(credentials, nonce),
      .bearings = {.home = several ? listener : used, .way = used, .beside_host = true}};
  for (Guest& guest : guests) {
    const Socket& socket = guest.link.socket();
    guest.link.Send({Kind::kWelcome,
                     {several ? 1 : 0},
                     {nonce, socket.local().bytes(), socket.peer().bytes(), listener.bytes()}});
    made.links[guest.rank] = std::move(guest.link);
  }
  return made;
}

Membership Enter(int rank, int size, const Message& welcome, Link& link,
                 const Credentials& credentials) {
  if (welcome.kind != Kind::kWelcome || welcome.parts.size() != 4) throw MalformedError(0);
  const Endpoint local = link.socket().local();
  const Endpoint way = link.socket().peer();
  if (way.size() == 0) {
    // Rank 0 has already closed the link, perhaps because of another rank.
    link.Pump();
    while (const std::optional<Message> last = link.Next()) {
      if (last->kind == Kind::kFailure) throw FailureOf(*last);
    }
    throw LostError(0);
  }
  Bearings bearings{.home = local, .way = way, .beside_host = true};
  if (local.is_tcp()) {
    bearings.translated =
        !SamePlace(way, Endpoint(welcome.Part(1))) || !SamePlace(local, Endpoint(welcome.Part(2)));
    bearings.beside_host =
        !bearings.translated && (way.is_loopback() || way.bare_host() == local.bare_host());
    // The others may not reach the address that this rank came through. They do reach rank 0's.
    const bool widens = bearings.beside_host && welcome.Number(0) == 1;
    bearings.home = (widens ? Endpoint(welcome.Part(3)) : local).WithPort(way.port());
  }
  Membership made{rank, size, {}, KeyOf(credentials, welcome.Part(0)), bearings};
  made.links[0] = std::move(link);
  return made;
}

}  // namespace allfold::bootstrap
