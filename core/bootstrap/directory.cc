#include "core/bootstrap/directory.h"

#include <netinet/in.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <utility>

#include "core/bootstrap/crypto.h"
#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {
namespace {

// Ranks on one side came to the same address of rank 0's machine, and so share a network.
constexpr uint64_t kEverySide = 0;  // Of ranks on that machine.
constexpr uint64_t kNoSide = 1;     // Of ranks whose way there is translated.

// The address follows.
struct Card {
  uint64_t process;
  uint64_t side;
};

uint64_t Digest(std::string_view bytes) {
  uint64_t digest = 0;
  std::memcpy(&digest, Sha256(bytes).data(), sizeof digest);
  return digest;
}

uint64_t ThisProcess() {
  static std::atomic<uint64_t> seed = 0;
  uint64_t none = 0;
  seed.compare_exchange_strong(none, Digest(RandomBytes(sizeof none)));
  return seed + (ForkGeneration() << 32) + getpid();
}

uint64_t SideOf(const Bearings& bearings) {
  if (bearings.translated) return kNoSide;
  return bearings.beside_host ? kEverySide : Digest(bearings.way.bare_host());
}

// A link-local address holds the number of an interface, which differs between machines.
Endpoint WithScopeOf(const Endpoint& address, const Endpoint& way) {
  if (address.family() != AF_INET6 || way.family() != AF_INET6) return address;
  sockaddr_in6 theirs{};
  sockaddr_in6 ours{};
  std::memcpy(&theirs, address.address(), sizeof theirs);
  std::memcpy(&ours, way.address(), sizeof ours);
  if (theirs.sin6_scope_id != 0) theirs.sin6_scope_id = ours.sin6_scope_id;
  return Endpoint({reinterpret_cast<const char*>(&theirs), sizeof theirs});
}

}  // namespace

Credentials Directory::CredentialsOf(int rank) const { return {Hmac(key, RankName(rank))}; }

Gate Directory::OpenGate() const {
  Socket listener = ListenOnFirst({home.Sibling()});
  // The job's own port stays free for its next join.
  if (home.is_tcp() && listener.local().port() == home.port()) {
    listener = ListenOnFirst({home.Sibling()});
  }
  return Gate(std::move(listener));
}

Directory Directory::Descend(const std::string& purpose, const std::vector<int>& members,
                             const std::vector<std::string>& addresses) const {
  Directory child{{}, {}, home};
  std::string name = purpose;
  for (size_t i = 0; i < members.size(); ++i) {
    name += " " + std::to_string(members[i]);
    Contact& contact = child.contacts.emplace_back(contacts[members[i]]);
    const Endpoint gate(addresses[i]);
    contact.address = gate.is_tcp() ? contact.address.WithPort(gate.port()) : gate;
  }
  child.key = Hmac(key, name);
  return child;
}

std::string MakeCard(const Bearings& bearings, const Gate& gate) {
  const Card card{ThisProcess(), SideOf(bearings)};
  return std::string(reinterpret_cast<const char*>(&card), sizeof card) + gate.endpoint().bytes();
}

std::vector<Contact> ReadCards(const std::vector<std::string>& cards, const Bearings& bearings) {
  const uint64_t side = SideOf(bearings);
  std::vector<Contact> contacts;
  for (const std::string_view bytes : cards) {
    Card card{};
    if (bytes.size() < sizeof card) throw MalformedError(std::ssize(contacts));
    std::memcpy(&card, bytes.data(), sizeof card);
    Endpoint address(bytes.substr(sizeof card));
    // Rank 0's machine is reached as it was in the join, whatever it takes its own address to be.
    if (address.is_tcp() && card.side == kEverySide && (address.is_wildcard() || side == kNoSide)) {
      address = bearings.way.WithPort(address.port());
    }
    const bool direct = side != kNoSide && card.side != kNoSide &&
                        (side == card.side || side == kEverySide || card.side == kEverySide);
    contacts.push_back({WithScopeOf(address, bearings.way), card.process, direct});
  }
  return contacts;
}

}  // namespace allfold::bootstrap
