// Turns a host's name into addresses. In a cluster a name may appear only after its machine has
// started, and may then move, so a join keeps asking. The system's resolver can block for minutes
// and cannot be interrupted, so a join asks on another thread and never waits for it.
#ifndef ALLFOLD_CORE_BOOTSTRAP_RESOLVER_H_
#define ALLFOLD_CORE_BOOTSTRAP_RESOLVER_H_

#include <chrono>
#include <future>
#include <string>
#include <thread>
#include <vector>

#include "core/base/error.h"
#include "core/bootstrap/endpoint.h"

namespace allfold::bootstrap {

// Asks once, and blocks. At least one endpoint, best first, or else it throws kNetwork.
std::vector<Endpoint> Resolve(const HostPort& address);

class Resolver {
 public:
  explicit Resolver(HostPort address);
  Resolver(const Resolver&) = delete;
  Resolver& operator=(const Resolver&) = delete;
  // A question that is still open is left to its thread, which ends with it.
  ~Resolver();

  // Asks again if that is due, and takes an answer that comes within `patience`.
  void Advance(std::chrono::milliseconds patience = {});

  // From the last answer that had any, best first.
  const std::vector<Endpoint>& endpoints() const { return endpoints_; }

  // Whether a caller who has waited for `elapsed` of `timeout` should stop. However short the
  // timeout, the first answer gets a moment.
  bool Expired(std::chrono::nanoseconds elapsed, std::chrono::nanoseconds timeout) const;

  // Whether asking again is of no use: the host is a number, or cannot be a name.
  bool settled() const { return settled_; }

  // Why there are no endpoints.
  Error Failure() const;

 private:
  struct Answer {
    std::vector<Endpoint> endpoints;
    std::string problem;
  };
  friend std::vector<Endpoint> Resolve(const HostPort& address);

  static Answer Ask(const HostPort& address, int flags);

  const HostPort address_;
  std::vector<Endpoint> endpoints_;
  std::string problem_;  // Of the last answer.
  bool answered_ = false;
  bool settled_ = false;
  std::chrono::milliseconds pause_;
  std::chrono::steady_clock::time_point next_question_;
  std::future<Answer> answer_;  // Valid while `thread_` is joinable.
  std::thread thread_;
};

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_RESOLVER_H_
