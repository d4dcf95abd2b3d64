#include "core/bootstrap/membership.h"

#include <algorithm>
#include <utility>

#include "core/bootstrap/crypto.h"
#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {
namespace {

Membership Read(const Message& welcome, int rank, Gate gate, const Credentials& credentials) {
  Membership made;
  for (size_t i = 0; i < welcome.numbers.size(); ++i) {
    if (welcome.numbers[i] == rank) made.rank = static_cast<int>(i);
    made.members.push_back(static_cast<int>(welcome.numbers[i]));
    made.directory.addresses.emplace_back(welcome.parts[i]);
  }
  made.directory.key = Hmac(credentials.key, "channel" + welcome.parts.back());
  made.directory.gate = std::move(gate);
  made.directory.gate.ExpectNotice(made.directory.NoticeFor(made.rank));
  return made;
}

}  // namespace

Credentials Directory::CredentialsFor(const std::string& purpose) const {
  return {Hmac(key, purpose)};
}

std::string Directory::NoticeFor(int rank) const { return Hmac(key, "without " + RankName(rank)); }

Gate OpenGateBeside(const Endpoint& endpoint) { return Gate(ListenOnFirst({endpoint.Sibling()})); }

Membership Welcome(int rank, std::vector<Guest> guests, Gate gate, const Credentials& credentials) {
  Message welcome{Kind::kWelcome, {rank}, {gate.endpoint().bytes()}};
  for (const Guest& guest : guests) {
    welcome.numbers.push_back(guest.rank);
    welcome.parts.push_back(guest.address);
  }
  welcome.parts.push_back(RandomBytes(32));

  Membership made = Read(welcome, rank, std::move(gate), credentials);
  const Frame frame = MakeFrame(welcome);
  made.links.emplace_back();
  for (Guest& guest : guests) made.links.emplace_back(std::move(guest.link)).Send(frame);
  return made;
}

Membership Enter(int rank, int host, const Endpoint& dialled, const Message& welcome, Link link,
                 Gate gate, const Credentials& credentials) {
  if (welcome.kind != Kind::kWelcome || welcome.parts.size() != welcome.numbers.size() + 1 ||
      welcome.Number(0) != host || std::ranges::count(welcome.numbers, rank) != 1) {
    throw MalformedError(host);
  }
  Membership made = Read(welcome, rank, std::move(gate), credentials);
  // A host that listens on a wildcard, or behind a translated address, does not know its own.
  Endpoint& hosts = made.directory.addresses[0];
  if (dialled.is_tcp()) hosts = dialled.WithPort(hosts.port());
  made.links.push_back(std::move(link));
  return made;
}

}  // namespace allfold::bootstrap
