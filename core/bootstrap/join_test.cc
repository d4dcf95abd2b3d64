#include <sys/resource.h>

#include "core/bootstrap/crypto.h"
#include "core/bootstrap/descriptor.h"
#include "core/bootstrap/expectations.h"
#include "core/bootstrap/handshake.h"
#include "core/bootstrap/membership.h"
#include "core/bootstrap/resolver.h"
#include "core/bootstrap/unique_id.h"

namespace allfold::bootstrap {
namespace {

using enum ErrorCode;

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

TEST(WelcomeTest, ARankThatReadsItLateLearnsWhyRankZeroHasGone) {
  for (const bool explained : {true, false}) {
    const Endpoint place = Endpoint::Abstract(RandomBytes(16));
    int error = 0;
    const Socket listener = Socket::Listen(place, error);
    Link link(place);
    {
      Link host(listener.Accept(error));
      host.Send({Kind::kWelcome, {0}, {"", "", "", ""}});
      host.Send(explained ? FailureMessage({kAborted, "enough", 2}) : Message{Kind::kGoodbye});
    }
    link.Pump();
    const Message welcome = link.Next().value_or(Message());
    ExpectError(explained ? kAborted : kPeerLost, explained ? 2 : 0, explained ? "enough" : "lost",
                [&] { Enter(1, 3, welcome, link, {}); });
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
    EXPECT_TRUE(Eventually([&] { return strays[100].Pump(), strays[100].ended(); }));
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
  // Rank 0 may fail, and reset the connection, before this has seen that it was made.
  EXPECT_TRUE(Eventually([&] { return Link(Rendezvous()), process.Ended(); }));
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

TEST(AddressTest, WhatCannotBeANameIsRefusedWithoutWaiting) {
  // The resolver refuses these by itself, and asks no server.
  for (const std::string& host : {std::string("a..b"), std::string(300, 'a')}) {
    for (const int rank : {0, 1}) {
      Health health;
      ExpectError(kNetwork, kNoRank, "neither an IP address nor a well-formed name", [&] {
        JoinByAddress(host, 1, "", rank, 2, {&health, std::chrono::nanoseconds::max(), {}});
      });
    }
  }
}

TEST(AddressTest, ANameServesHoweverShortTheTimeout) {
  Health health;
  EXPECT_EQ(
      JoinByAddress("localhost", FreePort(), "", 0, 1, {&health, std::chrono::nanoseconds(1), {}})
          ->size(),
      1);
}

TEST(AddressTest, RankZeroListensWhereItsOptionSays) {
  const uint16_t port = FreePort();
  const std::string listen = "127.0.0.1:" + std::to_string(port);
  RunThreads(2, [&](int rank) {
    Health health;
    Check(*JoinByAddress(rank == 0 ? "127.0.0.2" : "127.0.0.1", rank == 0 ? 1 : port, "", rank, 2,
                         {&health, kPatience, {}}, {.listen_address = listen}));
  });
  Health health;
  ExpectError(kInvalidArgument, kNoRank, "listen_address", [&] {
    JoinByAddress("127.0.0.1", port, "", 1, 2, {&health, kPatience, {}}, {.listen_address = "a:b"});
  });
}

TEST(AddressTest, AnIpv4AddressHasOneForm) {
  const Endpoint mapped = Resolve({"::ffff:127.0.1.1", 80})[0];
  EXPECT_EQ(mapped.bytes(), Resolve({"127.0.1.1", 80})[0].bytes());
  EXPECT_TRUE(mapped.is_loopback() && !mapped.is_wildcard());
  EXPECT_TRUE(Resolve({"::", 80})[0].is_wildcard());
  EXPECT_FALSE(Resolve({"2001:db8::1", 80})[0].is_loopback());
}

}  // namespace
}  // namespace allfold::bootstrap
