// A known set of ranks meets at the gate of the first, in any order.
#ifndef ALLFOLD_CORE_BOOTSTRAP_RENDEZVOUS_H_
#define ALLFOLD_CORE_BOOTSTRAP_RENDEZVOUS_H_

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/bootstrap/channel.h"
#include "core/bootstrap/membership.h"

namespace allfold::bootstrap {

struct Meeting {
  std::vector<Endpoint> endpoints;  // Where the host may be listening.
  Credentials credentials;
  std::vector<int> members;  // Sorted. The first is the host.
  int rank = 0;              // One of the members.
  std::string advice{};      // For the timeout's message.
  // Stands in for `endpoints`. A visitor resolves it again and again, until it gets in.
  std::optional<HostPort> address{};
  std::chrono::nanoseconds waited{};  // How much of its timeout the host has used to open its gate.
  std::function<void(int rank, const std::string&)> warn{};  // As in JoinOptions.
};

// What to say if `address`, which stands for `endpoint`, may be the reason for a timeout.
std::string AdviceOn(const HostPort& address, const Endpoint& endpoint);

// The host's side. The gate is closed before any rank hears the outcome, so
// that none can bring its next join to this one.
Membership Host(const Meeting& meeting, Gate& gate, const ChannelOptions& options);

// The others' side.
Membership Visit(const Meeting& meeting, const ChannelOptions& options);

// For a host whose address is taken. If another host of this meeting holds it, this fails both.
[[noreturn]] void ReportAddressInUse(const Meeting& meeting, const Endpoint& endpoint,
                                     const ChannelOptions& options);

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_RENDEZVOUS_H_
