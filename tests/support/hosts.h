// Pretend machines for the ranks: a network namespace each, on one bridge. All of it lies inside
// namespaces that this makes, so it reaches nothing else, and goes with the last process that uses
// it.
#ifndef ALLFOLD_TESTS_SUPPORT_HOSTS_H_
#define ALLFOLD_TESTS_SUPPORT_HOSTS_H_

#include <string>
#include <vector>

namespace allfold::multirank {

inline constexpr const char* kFirstHostAddress = "192.0.2.1";

class Hosts {
 public:
  // Needs unshare, iproute2 and the right to make a user namespace.
  explicit Hosts(int count);
  Hosts(const Hosts&) = delete;
  Hosts& operator=(const Hosts&) = delete;
  ~Hosts();

  bool available() const { return !namespaces_.empty(); }

  // The words that, put before a child's command, run it on a host.
  std::vector<std::string> Prefix(int host) const;

 private:
  std::vector<int> namespaces_;  // Descriptors: each host's, the bridge's, and the user namespace.
};

}  // namespace allfold::multirank

#endif  // ALLFOLD_TESTS_SUPPORT_HOSTS_H_
