// Socket addresses: TCP, or abstract Unix names, which leave no file behind.
#ifndef ALLFOLD_CORE_BOOTSTRAP_ENDPOINT_H_
#define ALLFOLD_CORE_BOOTSTRAP_ENDPOINT_H_

#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace allfold::bootstrap {

class Endpoint {
 public:
  Endpoint() = default;
  // From a `sockaddr`. Any bytes are safe: those that are no address cannot be connected to. An
  // IPv4 address in IPv6's form, as a listener for both reports it, becomes plain IPv4.
  explicit Endpoint(std::string_view bytes);

  // A name that is a hash of `seed`, and so tells nothing about it.
  static Endpoint Abstract(std::string_view seed);

  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t size() const { return size_; }
  std::string bytes() const { return {reinterpret_cast<const char*>(&storage_), size_}; }
  int family() const { return storage_.ss_family; }
  bool is_tcp() const { return family() == AF_INET || family() == AF_INET6; }

  // Whether it can be reached only from its own machine, and whether it stands for every address.
  bool is_loopback() const;
  bool is_wildcard() const;

  // These are for TCP.
  std::string host() const;
  std::string bare_host() const { return host().substr(0, host().find('%')); }  // No interface.
  uint16_t port() const;
  Endpoint WithPort(uint16_t port) const;

  // Another place to listen that the same peers can reach: a free port or a new name.
  Endpoint Sibling() const;

  std::string ToString() const;

 private:
  sockaddr_storage storage_{};
  socklen_t size_ = 0;
};

struct HostPort {
  std::string host;
  uint16_t port = 0;  // 0 where none was given.
};

// Reads "host", "host:port", "ipv6", "[ipv6]" or "[ipv6]:port". Errors begin with `source`.
HostPort ParseAddress(std::string_view text, const std::string& source);

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_ENDPOINT_H_
