#include "core/bootstrap/endpoint.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <optional>

#include "core/base/error.h"
#include "core/base/parse.h"
#include "core/bootstrap/crypto.h"

namespace allfold::bootstrap {
namespace {

constexpr size_t kMaxShownText = 300;
constexpr size_t kNameOffset = offsetof(sockaddr_un, sun_path) + 1;
constexpr size_t kPortOffset = offsetof(sockaddr_in, sin_port);
static_assert(kPortOffset == offsetof(sockaddr_in6, sin6_port));

template <typename Address>
Address As(const sockaddr_storage& storage) {
  Address address{};
  std::memcpy(&address, &storage, sizeof address);
  return address;
}

}  // namespace

Endpoint::Endpoint(std::string_view bytes)
    : size_(bytes.copy(reinterpret_cast<char*>(&storage_), sizeof storage_)) {
  const auto six = As<sockaddr_in6>(storage_);
  if (family() != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&six.sin6_addr)) return;
  sockaddr_in four{};
  four.sin_family = AF_INET;
  four.sin_port = six.sin6_port;
  four.sin_addr.s_addr = six.sin6_addr.s6_addr32[3];
  storage_ = {};
  size_ = sizeof four;
  std::memcpy(&storage_, &four, size_);
}

Endpoint Endpoint::Abstract(std::string_view seed) {
  Endpoint endpoint(std::string(kNameOffset, '\0') + "allfold-" +
                    Hex(Hmac(seed, "socket name").substr(0, 16)));
  endpoint.storage_.ss_family = AF_UNIX;
  return endpoint;
}

bool Endpoint::is_loopback() const {
  return is_tcp() && (host().starts_with("127.") || host() == "::1");
}

bool Endpoint::is_wildcard() const { return is_tcp() && (host() == "0.0.0.0" || host() == "::"); }

std::string Endpoint::host() const {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address(), size_, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

uint16_t Endpoint::port() const {
  uint16_t port = 0;
  std::memcpy(&port, reinterpret_cast<const char*>(&storage_) + kPortOffset, sizeof port);
  return ntohs(port);
}

Endpoint Endpoint::WithPort(uint16_t port) const {
  Endpoint changed = *this;
  port = htons(port);
  std::memcpy(reinterpret_cast<char*>(&changed.storage_) + kPortOffset, &port, sizeof port);
  return changed;
}

Endpoint Endpoint::Sibling() const { return is_tcp() ? WithPort(0) : Abstract(RandomBytes(16)); }

std::string Endpoint::ToString() const {
  if (!is_tcp()) return "@" + bytes().erase(0, kNameOffset);
  return (family() == AF_INET6 ? "[" + host() + "]" : host()) + ":" + std::to_string(port());
}

HostPort ParseAddress(std::string_view text, const std::string& source) {
  text = Trim(text);
  const auto malformed = [&] {
    return Error(ErrorCode::kInvalidArgument,
                 source + " is \"" + PlainText(text, kMaxShownText) +
                     "\"; write host:port or [ipv6]:port, with a port from 1 to 65535");
  };
  std::string_view host = text;
  std::string_view rest;
  if (text.starts_with('[')) {
    const size_t close = text.find(']');
    if (close == std::string_view::npos) throw malformed();
    host = text.substr(1, close - 1);
    rest = text.substr(close + 1);
  } else if (std::ranges::count(text, ':') == 1) {
    host = text.substr(0, text.find(':'));
    rest = text.substr(host.size());
  }
  host = Trim(host);
  if (host.empty() || host.find_first_of(" \t\r\n[]/") != std::string_view::npos) throw malformed();
  if (rest.empty()) return {std::string(host)};
  const std::optional<int> port = ParseInteger(rest.substr(1), 1, UINT16_MAX);
  if (rest[0] != ':' || !port) throw malformed();
  return {std::string(host), static_cast<uint16_t>(*port)};
}

}  // namespace allfold::bootstrap
