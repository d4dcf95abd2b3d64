#include "bench/gpu/model/pair.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <stdexcept>
#include <system_error>

namespace allfold::bench {
namespace {

constexpr std::array kRequestsToEnd = {SIGINT, SIGTERM, SIGHUP};

void Require(bool done, const char* what) {
  if (!done) throw std::system_error(errno, std::generic_category(), what);
}

}  // namespace

Pair::Pair() {
  sigset_t held;
  sigemptyset(&held);
  for (const int signal : kRequestsToEnd) sigaddset(&held, signal);
  pthread_sigmask(SIG_BLOCK, &held, nullptr);

  std::array<int, 2> ends = {};
  Require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0, "socketpair");
  child_ = fork();
  Require(child_ >= 0, "fork");
  socket_ = ends.at(rank());
  close(ends.at(1 - rank()));
}

Pair::~Pair() {
  close(socket_);
  if (child_ > 0) waitpid(child_, nullptr, 0);
}

void Pair::Swap(const void* own, size_t bytes, void* other) const {
  sigset_t pending;
  sigpending(&pending);
  for (const int signal : kRequestsToEnd) {
    if (sigismember(&pending, signal) == 1) throw std::runtime_error("interrupted");
  }
  const auto size = static_cast<ssize_t>(bytes);
  if (TEMP_FAILURE_RETRY(send(socket_, own, bytes, MSG_NOSIGNAL)) != size ||
      TEMP_FAILURE_RETRY(recv(socket_, other, bytes, 0)) != size) {
    throw std::runtime_error("the other rank has ended");
  }
}

}  // namespace allfold::bench
