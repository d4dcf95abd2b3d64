#include "tests/support/hosts.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "tests/support/check.h"

namespace allfold::multirank {
namespace {

// Prints its process ID when the links are up, and stays until the namespaces have been opened.
constexpr const char* kScript = R"(
PATH=$PATH:/usr/sbin:/sbin
mount -n -t tmpfs tmpfs /run
ip link add name hub type bridge
ip link set hub up
for host in $(seq "$0"); do
  ip netns add $host
  ip link add name port$host type veth peer name eth0 netns $host
  ip link set port$host master hub up
  nsenter --net=/run/netns/$host sh -ec "ip address add 192.0.2.$host/24 dev eth0
    ip link set lo up; ip link set eth0 up"
done
for try in $(seq 500); do
  ip -o link show | grep -v LOOPBACK | grep -qv "state UP" || break
  sleep 0.01
done
echo $$
exec sleep 60
)";

}  // namespace

Hosts::Hosts(int count) {
  const std::string command =
      Text("exec unshare --user --map-root-user --net --mount sh -ec '", kScript, "' ", count);
  // NOLINTNEXTLINE(bugprone-command-processor): the command holds no input.
  FILE* maker = popen(command.c_str(), "re");
  if (maker == nullptr) return;
  std::array<char, 32> line{};
  const bool ready = std::fgets(line.data(), line.size(), maker) != nullptr;
  if (const auto process = static_cast<pid_t>(std::strtol(line.data(), nullptr, 10));
      ready && process > 0) {
    const auto keep = [&](const std::string& path) {
      namespaces_.push_back(open(Text("/proc/", process, path).c_str(), O_RDONLY | O_CLOEXEC));
    };
    for (int host = 1; host <= count; ++host) keep(Text("/root/run/netns/", host));
    keep("/ns/net");
    keep("/ns/user");
    kill(process, SIGKILL);
  }
  pclose(maker);
}

Hosts::~Hosts() {
  for (const int descriptor : namespaces_) close(descriptor);
}

std::vector<std::string> Hosts::Prefix(int host) const {
  const std::string folder = Text("/proc/", getpid(), "/fd/");
  // UCX lists a host's interfaces from /sys, which shows those of the namespace that mounted it.
  return {"nsenter",
          "--preserve-credentials",
          Text("--user=", folder, namespaces_.back()),
          Text("--net=", folder, namespaces_.at(host)),
          "unshare",
          "--mount",
          "sh",
          "-c",
          R"(mount -n -t sysfs -o ro sysfs /sys; exec "$0" "$@")"};
}

}  // namespace allfold::multirank
