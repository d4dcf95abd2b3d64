#include "core/bootstrap/join.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <utility>

#include "core/base/parse.h"
#include "core/base/stopwatch.h"
#include "core/bootstrap/crypto.h"
#include "core/bootstrap/launcher.h"
#include "core/bootstrap/rendezvous.h"
#include "core/bootstrap/resolver.h"
#include "core/bootstrap/star_channel.h"
#include "core/bootstrap/unique_id.h"
#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {
namespace {

Meeting MeetingOf(int rank, int world_size, std::string key) {
  if (world_size < 1 || world_size > kMaxWorldSize) {
    throw Error(ErrorCode::kInvalidArgument, "the world size is " + std::to_string(world_size) +
                                                 "; it must be from 1 to " +
                                                 std::to_string(kMaxWorldSize));
  }
  if (rank < 0 || rank >= world_size) {
    throw Error(ErrorCode::kInvalidArgument,
                "rank " + std::to_string(rank) + " is out of range for a world size of " +
                    std::to_string(world_size) + "; ranks are numbered from 0");
  }
  Meeting meeting{{}, {std::move(key)}, std::vector<int>(world_size), rank};
  std::iota(meeting.members.begin(), meeting.members.end(), 0);
  return meeting;
}

std::unique_ptr<Channel> Join(const Meeting& meeting, const ChannelOptions& options) {
  if (meeting.rank != 0) return MakeChannel(Visit(meeting, options), options);
  Endpoint in_use;
  Gate gate(ListenOnFirst(meeting.endpoints, &in_use));
  if (!gate.is_open()) ReportAddressInUse(meeting, in_use, options);
  return MakeChannel(Host(meeting, gate, options), options);
}

std::string FirstLabel(std::string_view name) { return ParseWord(name.substr(0, name.find('.'))); }

// Whether `name` stands for this machine, which has it at a loopback address where the others have
// the real one. Debian's /etc/hosts says 127.0.1.1 for that, and others 127.0.0.1.
bool IsOwnNameOnLoopback(const std::string& name, const Endpoint& endpoint) {
  const std::string label = FirstLabel(name);
  if (!endpoint.is_loopback() || label == "localhost") return false;
  std::array<char, 256> own{};
  gethostname(own.data(), own.size() - 1);
  return label == FirstLabel(own.data()) || (endpoint.host() == "127.0.1.1" && label != "127");
}

// Where to listen so that whoever dials `address`, which resolves to `endpoints` here, gets
// through.
std::vector<Endpoint> PlacesToListen(const HostPort& address, std::vector<Endpoint> endpoints) {
  const auto first = std::ranges::find_if(endpoints, IsOfThisMachine);
  if (first == endpoints.end() || !IsOwnNameOnLoopback(address.host, *first)) return endpoints;
  return {Resolve({"::", address.port})[0], Resolve({"0.0.0.0", address.port})[0]};
}

// Waits until `address` resolves to this machine. Until then a name may be unknown, or still be
// that of a machine that this one replaces. At the timeout it returns the last answer.
std::vector<Endpoint> AwaitOwnAddress(const HostPort& address, Meeting& meeting,
                                      const ChannelOptions& options) {
  Resolver resolver(address);
  Stopwatch stopwatch(kSlice);
  for (bool warned = !meeting.warn;;) {
    resolver.Advance(kSlice);
    meeting.waited = stopwatch.Elapsed();
    const std::vector<Endpoint>& endpoints = resolver.endpoints();
    if (resolver.settled() || resolver.Expired(meeting.waited, options.timeout) ||
        std::ranges::any_of(endpoints, IsOfThisMachine)) {
      if (endpoints.empty()) throw resolver.Failure();
      return endpoints;
    }
    CheckWait(options, 0);
    if (meeting.waited < kGrace || std::exchange(warned, true)) continue;
    meeting.warn(0, endpoints.empty()
                        ? resolver.Failure().what()
                        : PlainText(address.host) + " resolves to " + endpoints[0].host() +
                              ", which is not an address of rank 0's machine");
  }
}

std::unique_ptr<Channel> JoinAt(const HostPort& address, Meeting meeting,
                                const ChannelOptions& options, const JoinOptions& joining) {
  std::optional<HostPort> listen;
  if (!joining.listen_address.empty()) {
    listen = ParseAddress(joining.listen_address,
                          "the option listen_address (or ALLFOLD_LISTEN_ADDRESS)");
    if (listen->port == 0) listen->port = address.port;
  }
  meeting.warn = joining.warn;
  if (meeting.rank != 0) {
    meeting.address = address;
    return Join(meeting, options);
  }
  const HostPort& own = listen ? *listen : address;
  meeting.endpoints = AwaitOwnAddress(own, meeting, options);
  if (!listen && meeting.members.size() > 1) {
    meeting.endpoints = PlacesToListen(address, meeting.endpoints);
  }
  meeting.advice = listen || meeting.endpoints[0].is_wildcard()
                       ? "; the others must reach that by way of " + PlainText(address.host) +
                             ", port " + std::to_string(address.port)
                       : AdviceOn(address, meeting.endpoints[0]);
  return Join(meeting, options);
}

std::unique_ptr<Channel> Accept(const Invitation& invitation, int rank, int world_size,
                                const ChannelOptions& options, const JoinOptions& joining) {
  Meeting meeting = MeetingOf(rank, world_size, invitation.secret);
  if (!invitation.address.host.empty()) {
    return JoinAt(invitation.address, std::move(meeting), options, joining);
  }
  meeting.endpoints = {Endpoint::Abstract(invitation.secret)};
  meeting.advice =
      "; every rank needs the same unique ID, and ranks on other machines or in other network "
      "namespaces need one that was made with an address";
  return Join(meeting, options);
}

}  // namespace

UniqueId GenerateUniqueId(const std::string& address) {
  Invitation invitation{RandomBytes(kSecretSize), {}};
  const std::string text = address.empty() ? ReadVariable("ALLFOLD_ADDRESS") : address;
  if (text.empty()) return EncodeId(invitation);
  HostPort& place = invitation.address;
  place = ParseAddress(text, address.empty() ? "ALLFOLD_ADDRESS" : "the address");
  if (place.port == 0) {
    const Endpoint vacant = ListenOnFirst(PlacesToListen(place, Resolve(place))).local();
    // Where the name means more to the other machines than to this one, they get the name.
    const bool by_name = vacant.is_wildcard() && place.host.size() <= kMaxHostSize;
    place = {by_name ? place.host : vacant.host(), vacant.port()};
  } else if (place.host.size() > kMaxHostSize) {
    place.host = Resolve(place)[0].host();
  }
  return EncodeId(invitation);
}

std::unique_ptr<Channel> JoinById(const UniqueId& id, int rank, int world_size,
                                  const ChannelOptions& options, const JoinOptions& joining) {
  return Accept(DecodeId(id), rank, world_size, options, joining);
}

std::unique_ptr<Channel> JoinByAddress(const std::string& host, uint16_t port,
                                       const std::string& token, int rank, int world_size,
                                       const ChannelOptions& options, const JoinOptions& joining) {
  const HostPort parsed = ParseAddress(host, "the host");
  if (port == 0 || parsed.port != 0) {
    throw Error(ErrorCode::kInvalidArgument,
                "the port must be from 1 to 65535, and be given apart from the host");
  }
  return JoinAt({parsed.host, port}, MeetingOf(rank, world_size, Sha256(token)), options, joining);
}

std::unique_ptr<Channel> JoinByLauncher(const std::string& token, const ChannelOptions& options,
                                        const JoinOptions& joining) {
  const Launch launch = ReadLaunch(joining.launcher_port);
  if (launch.invitation) {
    return Accept(*launch.invitation, launch.rank, launch.world_size, options, joining);
  }
  Meeting meeting = MeetingOf(launch.rank, launch.world_size, Sha256(launch.job + token));
  if (launch.address) return JoinAt(*launch.address, std::move(meeting), options, joining);
  // Jobs of one rank may look alike, and have nobody to meet.
  const std::string job = launch.world_size == 1 ? RandomBytes(kSecretSize) : launch.job;
  meeting.endpoints = {Endpoint::Abstract(job + std::to_string(geteuid()))};
  meeting.credentials.same_user = true;
  meeting.advice =
      "; ranks in separate network or process namespaces need ALLFOLD_ADDRESS=host:port";
  return Join(meeting, options);
}

}  // namespace allfold::bootstrap
