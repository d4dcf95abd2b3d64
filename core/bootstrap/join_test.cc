#include <sys/resource.h>

#include <map>

#include "core/bootstrap/crypto.h"
#include "core/bootstrap/descriptor.h"
#include "core/bootstrap/expectations.h"
#include "core/bootstrap/handshake.h"
#include "core/bootstrap/launcher.h"

namespace allfold::bootstrap {
namespace {

using enum ErrorCode;
using Variables = std::map<std::string, std::string>;

void Check(Channel& channel) {
  const std::vector<int> ranks = channel.AllGatherValue("ranks", channel.rank());
  for (int rank = 0; rank < channel.size(); ++rank) EXPECT_EQ(ranks.at(rank), rank);
}

uint16_t FreePort() { return DecodeId(GenerateUniqueId("127.0.0.1")).address.port; }

class JoinTest : public TransportTest {
 protected:
  void Join(int rank, int size, std::chrono::nanoseconds timeout = kPatience) const {
    Health health;
    Check(*JoinById(id, rank, size, {&health, timeout, {}}));
  }

  Endpoint Rendezvous() const {
    return *GetParam() == '\0' ? Endpoint::Abstract(invitation.secret)
                               : Resolve(invitation.address)[0];
  }

  // A connection that has passed rank 0's gate, for a test to play a rank by hand.
  Link Enter() const {
    std::optional<Dial> dial;
    EXPECT_TRUE(Eventually([&] {
      if (!dial || dial->link().ended()) dial.emplace(Rendezvous(), Credentials{invitation.secret});
      dial->link().Pump();
      return dial->Advance({}) == Dial::State::kOpen;
    }));
    return std::move(dial->link());
  }

  const UniqueId id = GenerateUniqueId(GetParam());
  const Invitation invitation = DecodeId(id);
};
INSTANTIATE_TEST_SUITE_P(, JoinTest, Transports(), TransportName);

TEST_P(JoinTest, RanksStartInAnyOrderAndAnIdServesAgain) {
  RunThreads(4, [&](int rank) {
    for (int round = 0; round < 12; ++round) {
      if (round % 6 == rank) std::this_thread::sleep_for(kShort / 10);
      Join(rank, 4, std::chrono::nanoseconds::max());
    }
  });
}

TEST_P(JoinTest, LimitsAreRefused) {
  ExpectError(kInvalidArgument, kNoRank, "from 1 to 1024", [&] { Join(0, kMaxWorldSize + 1); });
  ExpectError(kInvalidArgument, kNoRank, "from 1 to 1024", [&] { Join(0, 0); });
  ExpectError(kInvalidArgument, kNoRank, "out of range", [&] { Join(2, 2); });
  ExpectError(kInvalidArgument, kNoRank, "out of range", [&] { Join(-1, 2); });
}

TEST_P(JoinTest, MissingRanksAreNamedAtTheEarliestTimeout) {
  ExpectError(kTimeout, 0, *GetParam() == '\0' ? "other machines" : "loopback",
              [&] { Join(1, 2, kShort); });
  RunThreads(2, [&](int rank) {
    if (rank == 1) Enter();  // Waits for rank 0.
    ExpectError(kTimeout, 2, "also missing: rank 3",
                [&] { Join(rank, 4, rank == 0 ? kPatience : 3 * kShort); });
  });
}

TEST_P(JoinTest, ADuplicateRankFailsAll) {
  for (const int twice : {0, 1}) {
    RunThreads(3, [&](int index) {
      ExpectError(kMismatch, twice, "duplicate", [&] { Join(index == 2 ? twice : index, 3); });
    });
  }
}

TEST_P(JoinTest, DifferingWorldSizesFailAll) {
  RunThreads(2, [&](int rank) {
    ExpectError(kMismatch, 1, "rank 1 has world size 3 but rank 0 has 2",
                [&] { Join(rank, 2 + rank); });
  });
}

TEST_P(JoinTest, DifferingProtocolVersionsFailAll) {
  RunThreads(2, [&](int rank) {
    ExpectError(kMismatch, 1, "protocol version 99", [&] {
      if (rank == 0) return Join(0, 2);
      Link link = Enter();
      link.Send({Kind::kHello, {99, 1}});
      Eventually([&] { return link.Pump(), link.ended(); });
      throw FailureOf(link.Next().value_or(Message()));
    });
  });
}

TEST_P(JoinTest, ARankThatDiesWhileJoiningIsNamed) {
  RunThreads(2, [&](int rank) {
    if (rank == 0) return ExpectError(kPeerLost, 1, "was lost", [&] { Join(0, 3); });
    Enter().Send({Kind::kHello, {kProtocolVersion, 1, 3, INT64_MAX}});
  });
}

TEST_P(JoinTest, AnInterruptEndsTheJoin) {
  for (const int rank : {0, 1}) {
    Health health;
    ExpectError(kAborted, rank, "interrupted", [&] {
      JoinById(id, rank, 2, {&health, kPatience, [polls = 0]() mutable { return ++polls > 3; }});
    });
  }
}

TEST_P(JoinTest, StraysDoNotDisturb) {
  RunThreads(2, [&](int rank) {
    if (rank == 0) return Join(0, 2);
    Enter();
    for (const std::string& bytes :
         {std::string("GET /healthz HTTP/1.1\r\n\r\n"), std::string(4, '\xff'),
          std::string(5000, '\0'), Encode({Kind::kHello, {kProtocolVersion, 1, 2}}),
          Encode(FailureMessage({kAborted, "not proven"})),
          Encode({Kind::kResponse, {}, {std::string(16, 'n'), std::string(32, 'p')}})}) {
      Link stray(Rendezvous());
      stray.Send(std::make_shared<std::string>(bytes));
      EXPECT_TRUE(Eventually([&] { return stray.Pump(), stray.ended(); })) << bytes;
    }
    std::vector<Link> strays(200);
    for (Link& stray : strays) stray = Link(Rendezvous());
    EXPECT_TRUE(Eventually([&] { return strays[0].Pump(), strays[0].ended(); }));
    Join(1, 2);
  });
}

TEST_P(JoinTest, AGateWithoutTheSecretIsNotTrusted) {
  const Socket listener = ListenOnFirst({Rendezvous()});
  RunThreads(2, [&](int rank) {
    if (rank == 1) return ExpectError(kAuthentication, 1, "turned away", [&] { Join(1, 2); });
    Link link;
    int error = 0;
    Eventually([&] { return link = Link(listener.Accept(error)), !link.ended(); });
    link.Send({Kind::kChallenge, {}, {"allfold", std::string(16, 'n')}});
    std::optional<Message> response;
    ASSERT_TRUE(Eventually([&] { return link.Pump(), (response = link.Next()).has_value(); }));
    EXPECT_EQ(Encode(*response).find(invitation.secret), std::string::npos);
    link.Send({Kind::kProof, {}, {response->parts.at(1)}});  // Reflects the dialler's own proof.
    Eventually([&] { return link.Pump(), link.ended(); });
  });
}

TEST_P(JoinTest, AnAddressInUseIsReported) {
  const Socket occupant = ListenOnFirst({Rendezvous()});
  ExpectError(kNetwork, 0, "already in use", [&] { Join(0, 2, kShort); });
}

TEST_P(JoinTest, RunningOutOfDescriptorsIsExplained) {
  Process process([&] {
    Health health;
    bool lowered = false;
    const auto lower = [&] {
      const rlimit limit{static_cast<rlim_t>(Descriptor(dup(0)).get()), 64};
      if (!std::exchange(lowered, true)) setrlimit(RLIMIT_NOFILE, &limit);
      return false;
    };
    ExpectError(kSystem, kNoRank, "ulimit -n",
                [&] { JoinById(id, 0, 2, {&health, kPatience, lower}); });
  });
  Eventually([&] { return Link(Rendezvous()).socket().peer().size() > 0; });
  EXPECT_TRUE(process.Passes());
}

TEST(AddressTest, AWrongTokenIsTurnedAwayAndTheJoinGoesOn) {
  const uint16_t port = FreePort();
  RunThreads(2, [&](int rank) {
    Health health;
    const auto join = [&](const std::string& token) {
      Check(*JoinByAddress("localhost", port, token, rank, 2, {&health, kPatience, {}}));
    };
    if (rank == 1) ExpectError(kAuthentication, 1, "token", [&] { join("wrong"); });
    if (rank == 1) ExpectError(kAuthentication, 1, "token", [&] { join(""); });
    join("right");
  });
}

TEST(AddressTest, BadHostsAndPortsAreRefused) {
  Health health;
  const ChannelOptions options{&health, kPatience, {}};
  ExpectError(kInvalidArgument, kNoRank, "port",
              [&] { JoinByAddress("::1", 0, "", 0, 1, options); });
  ExpectError(kInvalidArgument, kNoRank, "host", [&] { JoinByAddress("", 1, "", 0, 1, options); });
}

// Makes `variables` the whole environment while it lives.
class Environment {
 public:
  explicit Environment(const Variables& variables) {
    entries_.reserve(variables.size());
    for (const auto& [name, value] : variables) {
      pointers_.push_back(entries_.emplace_back(name).append("=").append(value).data());
    }
    pointers_.push_back(nullptr);
    environ = pointers_.data();
  }
  Environment(const Environment&) = delete;
  Environment& operator=(const Environment&) = delete;
  ~Environment() { environ = previous_; }

 private:
  char** const previous_ = environ;
  std::vector<std::string> entries_;
  std::vector<char*> pointers_;
};

Variables operator+(const Variables& base, Variables changes) {
  changes.insert(base.begin(), base.end());
  return changes;
}

const Variables kTorchrun = {{"RANK", " 1 "},
                             {"WORLD_SIZE", "4\n"},
                             {"LOCAL_WORLD_SIZE", "2"},
                             {"MASTER_ADDR", "head"},
                             {"MASTER_PORT", "29500"}};
const Variables kMpirun = {{"OMPI_COMM_WORLD_RANK", "2"},
                           {"OMPI_COMM_WORLD_SIZE", "4"},
                           {"OMPI_COMM_WORLD_LOCAL_RANK", "0"},
                           {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"}};
const Variables kSrun = {
    {"SLURM_PROCID", "3"},         {"SLURM_STEP_NUM_TASKS", "4"},
    {"SLURM_LOCALID", "1"},        {"SLURM_JOB_ID", "77"},
    {"SLURM_STEP_NUM_NODES", "2"}, {"SLURM_STEP_NODELIST", "r[1,2]-n[03-05,9],x"}};

Launch Read(const Variables& variables) {
  const Environment environment(variables);
  return ReadLaunch();
}

TEST(LauncherTest, TheInnermostLauncherCounts) {
  const Variables own = {
      {"ALLFOLD_RANK", "0"}, {"ALLFOLD_WORLD_SIZE", "1"}, {"ALLFOLD_ADDRESS", "[::1]:5"}};
  EXPECT_EQ(Read(kSrun).rank, 3);
  EXPECT_EQ(Read(kSrun + kMpirun).rank, 2);
  EXPECT_EQ(Read(kSrun + kMpirun + kTorchrun).rank, 1);
  EXPECT_EQ(Read(kSrun + kMpirun + kTorchrun + own).rank, 0);
  const Environment environment(kSrun);
  EXPECT_EQ(LauncherLocalRank(), 1);
}

TEST(LauncherTest, FindsWhereToMeet) {
  const HostPort torch = Read(kTorchrun).address.value();
  EXPECT_EQ(torch.host + ":" + std::to_string(torch.port), "head:29501");
  EXPECT_EQ(Read(kTorchrun + Variables{{"ALLFOLD_ADDRESS", " other:7 "}}).address->port, 7);
  EXPECT_EQ(Read(kSrun).address->host, "r1-n03");
  EXPECT_NE(Read(kSrun).address->port,
            Read(kSrun + Variables{{"SLURM_STEP_ID", "1"}}).address->port);
  EXPECT_FALSE(Read(kSrun + Variables{{"SLURM_STEP_NUM_NODES", "1"}}).address);
  EXPECT_FALSE(Read(kMpirun).address);

  const Variables restarted = {{"TORCHELASTIC_RESTART_COUNT", "1"}};
  const Variables local = kTorchrun + Variables{{"LOCAL_WORLD_SIZE", "4"}};
  EXPECT_FALSE(Read(local).address);
  EXPECT_NE(Read(local).job, Read(local + restarted).job);
  EXPECT_EQ(Read(kTorchrun).job, Read(kTorchrun + restarted).job);
}

TEST(LauncherTest, ErrorsNameTheVariable) {
  const auto refused = [](const Variables& base, const std::string& name, const std::string& value,
                          const std::string& text = "") {
    ExpectError(kInvalidArgument, kNoRank, text.empty() ? name : text,
                [&] { Read(base + Variables{{name, value}}); });
  };
  refused({}, "SLURM_PROCID", "0", "no launcher");
  for (const char* value : {"4", "-1", "1x", "99999999999"}) refused(kTorchrun, "RANK", value);
  refused(kTorchrun, "WORLD_SIZE", "1025");
  refused(kTorchrun, "MASTER_PORT", "");
  refused(kTorchrun, "MASTER_ADDR", "");
  refused(kTorchrun, "ALLFOLD_ADDRESS", "head");
  refused(kSrun, "SLURM_STEP_NODELIST", "n[1");
  refused(kMpirun, "OMPI_COMM_WORLD_LOCAL_SIZE", "2", "-x ALLFOLD_ADDRESS");
  for (const std::string& id : {std::string(), std::string(256, '0'), std::string(256, 'g')}) {
    refused({{"ALLFOLD_RANK", "0"}, {"ALLFOLD_WORLD_SIZE", "1"}}, "ALLFOLD_ID", id);
  }
}

TEST(LauncherTest, LaunchedProcessesJoin) {
  const UniqueId id = GenerateUniqueId("");
  const Variables torchrun = {{"WORLD_SIZE", "2"},
                              {"MASTER_ADDR", "127.0.0.1"},
                              {"MASTER_PORT", std::to_string(FreePort() - 1)},
                              {"TORCHELASTIC_RUN_ID", Hex(RandomBytes(8))}};
  const Variables own = {
      {"ALLFOLD_WORLD_SIZE", "2"},
      {"ALLFOLD_ID", Hex({reinterpret_cast<const char*>(id.data()), id.size()})}};
  for (const Variables& launch : {own, torchrun, torchrun + Variables{{"LOCAL_WORLD_SIZE", "2"}}}) {
    const auto join = [&](int rank) {
      const char* const name = launch == own ? "ALLFOLD_RANK" : "RANK";
      const Environment environment(launch + Variables{{name, std::to_string(rank)}});
      Health health;
      Check(*JoinByLauncher("token", {&health, kPatience, {}}));
    };
    Process process([&] { join(0); });
    join(1);
    EXPECT_TRUE(process.Passes());
  }
}

}  // namespace
}  // namespace allfold::bootstrap
