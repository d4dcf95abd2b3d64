// The three ways to join, and the errors of start-up as a caller of the C API sees them.
#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>

#include "tests/support/batch.h"

namespace allfold::multirank {
namespace {

constexpr const char* kLoopback = "127.0.0.1";

// A port that rank 0 holds. Unless it is listened on, the library can bind it too. Together.
class Port {
 public:
  Port(Rank& rank, bool listening) : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof(address);
    const int on = 1;
    Require(setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) == 0 &&
                bind(socket_, generic, size) == 0 && getsockname(socket_, generic, &size) == 0 &&
                (!listening || listen(socket_, 1) == 0),
            "a free port");
    number_ = rank.Exchange(ntohs(address.sin_port))[0];
  }
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port() { close(socket_); }

  uint16_t number() const { return number_; }

 private:
  int socket_;
  uint16_t number_;
};

void Use(Rank& rank, allfold_comm* handle) {
  Comm comm = rank.Adopt(handle);
  Require(comm.rank() == rank.index() && comm.size() == rank.size() &&
              allfold_comm_get_device(handle) == rank.device(),
          "the rank, world size and device that were asked for");
  rank.Barrier();
  Batch(comm, {{}}).Run();
}

Outcome JoinAs(Rank& rank, int number, int world_size, const Options& options = {}) {
  const Config config = rank.Configure(options);
  const allfold_unique_id id = rank.NewId();
  allfold_comm* handle = nullptr;
  Outcome outcome = allfold_comm_new(&id, number, world_size, config.get(), &handle);
  Require(handle == nullptr, "no communicator");
  return outcome;
}

SCENARIO(Joining, ByIdInAnyOrder, .cpu = "t3 p4 m4", .cuda = "m4") {
  for (const bool zero_first : {true, false}) {
    allfold_unique_id id{};
    Must(allfold_unique_id_generate(zero_first ? nullptr : kLoopback, &id));
    id = rank.Exchange(id).back();
    Sleep(0.02 * (zero_first ? rank.index() : rank.size() - rank.index()));
    allfold_comm* handle = nullptr;
    Must(allfold_comm_new(&id, rank.index(), rank.size(), rank.Configure().get(), &handle));
    Use(rank, handle);
  }
}

SCENARIO(Joining, ByAddressWithAToken, .cpu = "t3 p2", .cuda = "p2") {
  const Port port(rank, false);
  allfold_comm* handle = nullptr;
  const auto join = [&](const Options& options) {
    return allfold_comm_new_from_address(kLoopback, port.number(), rank.index(), rank.size(),
                                         rank.Configure(options).get(), &handle);
  };
  // Being turned away does not disturb the others.
  for (int milliseconds = 200; rank.is_last(); milliseconds *= 2) {
    const Outcome outcome = join({{"token", "wrong"}, {"timeout", Text(milliseconds, "ms")}});
    if (outcome.code == ALLFOLD_ERROR_CODE_TIMEOUT && milliseconds < 5000) continue;
    MustFail(outcome, ALLFOLD_ERROR_CODE_AUTHENTICATION, "token");
    break;
  }
  Must(join({{"token", "right"}}));
  Use(rank, handle);
}

SCENARIO(Joining, FromTheEnvironment, .cpu = "p2", .cuda = "p2") {
  const Port port(rank, false);
  const Options variables = {{"ALLFOLD_RANK", Text(rank.index())},
                             {"ALLFOLD_WORLD_SIZE", Text(rank.size())},
                             {"ALLFOLD_ADDRESS", Text(kLoopback, ":", port.number())}};
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  allfold_comm* handle = nullptr;
  Must(allfold_comm_new_from_env(rank.Configure().get(), &handle));
  for (const auto& variable : variables) unsetenv(variable.first.c_str());
  Use(rank, handle);
}

SCENARIO(Joining, AMissingRankIsNamed, .cpu = "t1") {
  MustBlame(JoinAs(rank, 0, 2, {{"timeout", "50ms"}}), ALLFOLD_ERROR_CODE_TIMEOUT, 1);
  MustBlame(JoinAs(rank, 1, 2, {{"timeout", "50ms"}}), ALLFOLD_ERROR_CODE_TIMEOUT, 0);
}

SCENARIO(Joining, EachDisagreementHasItsOwnMessage, .cpu = "t3") {
  const bool odd = rank.is_last();
  MustFail(JoinAs(rank, odd ? 1 : rank.index(), 3), ALLFOLD_ERROR_CODE_MISMATCH, "duplicate");
  MustFail(JoinAs(rank, rank.index(), odd ? 4 : 3), ALLFOLD_ERROR_CODE_MISMATCH, "world size");
  MustFail(JoinAs(rank, rank.index(), 3, {{"deterministic", odd ? "true" : "false"}}),
           ALLFOLD_ERROR_CODE_MISMATCH, "deterministic");
}

SCENARIO(Joining, WrongArgumentsAreRefusedAtOnce, .cpu = "t1") {
  MustFail(JoinAs(rank, 2, 2), ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, "out of range");
  MustFail(JoinAs(rank, -1, 2), ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, "out of range");
  MustFail(JoinAs(rank, 0, 0), ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, "world size");
  MustFail(JoinAs(rank, 0, 1 << 30), ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, "world size");

  const Config config = rank.Configure();
  allfold_comm* handle = nullptr;
  allfold_unique_id id = rank.NewId();
  id.bytes[ALLFOLD_UNIQUE_ID_SIZE - 1] ^= 1;
  MustFail(allfold_comm_new(&id, 0, 2, config.get(), &handle), ALLFOLD_ERROR_CODE_INVALID_ARGUMENT,
           "damaged");
  const Port taken(rank, true);
  MustFail(allfold_comm_new_from_address(kLoopback, taken.number(), 0, 2, config.get(), &handle),
           ALLFOLD_ERROR_CODE_NETWORK, "in use");
}

}  // namespace
}  // namespace allfold::multirank
