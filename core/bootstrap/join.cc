#include "core/bootstrap/join.h"

#include <unistd.h>

#include <numeric>
#include <utility>

#include "core/base/parse.h"
#include "core/bootstrap/crypto.h"
#include "core/bootstrap/launcher.h"
#include "core/bootstrap/rendezvous.h"
#include "core/bootstrap/star_channel.h"
#include "core/bootstrap/unique_id.h"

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

std::unique_ptr<Channel> JoinAt(const HostPort& address, Meeting meeting,
                                const ChannelOptions& options) {
  meeting.endpoints = Resolve(address);
  const std::string host = meeting.endpoints[0].host();
  if (host.starts_with("127.") || host == "::1") {
    meeting.advice = "; " + address.host + " is a loopback address, out of other machines' reach";
  }
  return Join(meeting, options);
}

std::unique_ptr<Channel> Accept(const Invitation& invitation, int rank, int world_size,
                                const ChannelOptions& options) {
  Meeting meeting = MeetingOf(rank, world_size, invitation.secret);
  if (!invitation.address.host.empty()) {
    return JoinAt(invitation.address, std::move(meeting), options);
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
    const Endpoint vacant = ListenOnFirst(Resolve(place)).local();
    place = {vacant.host(), vacant.port()};
  } else if (place.host.size() > kMaxHostSize) {
    place.host = Resolve(place)[0].host();
  }
  return EncodeId(invitation);
}

std::unique_ptr<Channel> JoinById(const UniqueId& id, int rank, int world_size,
                                  const ChannelOptions& options) {
  return Accept(DecodeId(id), rank, world_size, options);
}

std::unique_ptr<Channel> JoinByAddress(const std::string& host, uint16_t port,
                                       const std::string& token, int rank, int world_size,
                                       const ChannelOptions& options) {
  const HostPort parsed = ParseAddress(host, "the host");
  if (port == 0 || parsed.port != 0) {
    throw Error(ErrorCode::kInvalidArgument,
                "the port must be from 1 to 65535, and be given apart from the host");
  }
  return JoinAt({parsed.host, port}, MeetingOf(rank, world_size, Sha256(token)), options);
}

std::unique_ptr<Channel> JoinByLauncher(const std::string& token, const ChannelOptions& options) {
  const Launch launch = ReadLaunch();
  if (launch.invitation) return Accept(*launch.invitation, launch.rank, launch.world_size, options);
  Meeting meeting = MeetingOf(launch.rank, launch.world_size, Sha256(launch.job + token));
  if (launch.address) return JoinAt(*launch.address, std::move(meeting), options);
  meeting.endpoints = {Endpoint::Abstract(launch.job + std::to_string(geteuid()))};
  meeting.credentials.same_user = true;
  meeting.advice = "; ranks in separate network namespaces need ALLFOLD_ADDRESS=host:port";
  return Join(meeting, options);
}

}  // namespace allfold::bootstrap
