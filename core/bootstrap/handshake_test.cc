// Strangers at a gate starve nobody, and ranks that differ at a join are named fairly.
#include <array>

#include "core/bootstrap/expectations.h"
#include "core/bootstrap/letters.h"
#include "core/bootstrap/roster.h"
#include "core/bootstrap/unique_id.h"

namespace allfold::bootstrap {
namespace {

using enum ErrorCode;

class StrangersTest : public RanksTest {};
INSTANTIATE_TEST_SUITE_P(, StrangersTest, Transports(), TransportName);

std::vector<Link> Crowd(const Endpoint& gate) {
  std::vector<Link> idle(300);
  for (Link& link : idle) link = Link(gate);
  return idle;
}

TEST(StrangersAtTheJoinTest, TheyDoNotStarveItAtAnyLimit) {
  for (const int spare : {2, 40}) {
    const uint16_t port = DecodeId(GenerateUniqueId("127.0.0.1")).address.port;
    const auto join = [&](int rank) {
      Health health;
      JoinByAddress("127.0.0.1", port, "", rank, 2, {&health, 20 * kShort, {}})->Barrier("joined");
    };
    const Endpoint gate = Ipv4("127.0.0.1", port);
    Process host([&] {
      LimitDescriptors(spare);
      join(0);
    });
    Eventually([&] { return Link(gate).socket().peer().size() > 0; });
    const std::vector<Link> idle = Crowd(gate);
    join(1);
    EXPECT_TRUE(host.Passes());
  }
}

TEST_P(StrangersTest, TheyTakeFewDescriptorsAndStarveNoGroupOrSurvivor) {
  const auto body = [](TestRank& self) {
    const Endpoint gate(self.channel->AllGather("gate", Listeners().at(0).bytes())[1]);
    const int before = CountEntries("/proc/self/fd");
    std::vector<Link> idle;
    if (self.rank == 0) {
      idle = Crowd(gate);
      // The last has been challenged or dropped, so the queue is empty.
      EXPECT_TRUE(Eventually([&] { return idle.back().Pump(), idle.back().Next().has_value(); }));
    }
    self.channel->Barrier("crowded");
    if (self.rank == 1) {
      EXPECT_LE(CountEntries("/proc/self/fd"), before + 8);
    }
    std::array<Health, 2> healths;
    const auto group = self.channel->Split({1, 2}, {&healths[0], kPatience, {}});
    if (group) group->Barrier("grouped");
    self.channel->Barrier("grouped");
    if (self.rank == 0) return self.channel.reset();
    EXPECT_EQ(self.channel->Regroup({&healths[1], kPatience, {}}).members, (Ranks{1, 2}));
  };
  Process poor([&] {
    LimitDescriptors(24);
    As(1, 3, body);
  });
  As({0, 2}, 3, body);
  EXPECT_TRUE(poor.Passes());
}

TEST(LetterTest, OnlyItsReceiverCanOpenIt) {
  const Message message = FailureMessage({kAborted, std::string(10'000, 'x'), 1});
  Parser stranger;
  stranger.Feed(*Seal(message, {"key"}));
  Message letter = stranger.Next().value_or(Message());
  EXPECT_TRUE(Unseal(letter, {"key"}) == message);
  EXPECT_FALSE(Unseal(letter, {"another key"}));
  letter.parts.at(1).back() = 'y';
  EXPECT_FALSE(Unseal(letter, {"key"}));
}

TEST(RosterTest, NamesTheRankThatDiffersFromAMajorityOrNone) {
  struct Case {
    int hosts_size;
    std::vector<std::vector<int64_t>> hellos;  // Version, rank, world size.
    int at_fault;
  };
  constexpr int64_t kOurs = kProtocolVersion;
  const std::vector<Case> cases = {{4, {{kOurs, 1, 4}, {kOurs, 2, 8}, {kOurs, 3, 4}}, 2},
                                   {8, {{kOurs, 1, 4}, {kOurs, 2, 4}, {kOurs, 3, 4}}, 0},
                                   {2, {{kOurs, 3, 4}, {kOurs, 1, 4}, {kOurs, 2, 4}}, 0},
                                   {2, {{kOurs, 3, 4}}, kNoRank},
                                   {2, {{kOurs, 1, 3}}, 1},
                                   {4, {{kOurs, 1, 3}}, kNoRank},
                                   {4, {{kOurs, 1, 4}, {kOurs, 2, 5}, {kOurs, 3, 5}}, kNoRank},
                                   {3, {{1, 1}, {1, 2}}, 0},
                                   {3, {{1, 1}, {kOurs, 2, 3}}, 1},
                                   {3, {{1, 1}}, kNoRank}};
  for (size_t i = 0; i < cases.size(); ++i) {
    SCOPED_TRACE(i);
    Roster roster(cases[i].hosts_size);
    for (const std::vector<int64_t>& numbers : cases[i].hellos) roster.Add({Kind::kHello, numbers});
    ExpectError(kMismatch, cases[i].at_fault, "must have the same",
                [&] { throw Error(roster.Fault().value_or(Error(kInternal, "none"))); });
  }
}

TEST_P(StrangersTest, ARankZeroWithTooSmallAWorldWaitsToHearTheOthers) {
  const UniqueId id = GenerateUniqueId(GetParam());
  RunThreads(4, [&](int rank) {
    Health health;
    ExpectError(kMismatch, 0, "rank 0 has world size 2 but rank",
                [&] { JoinById(id, rank, rank == 0 ? 2 : 4, {&health, kPatience, {}}); });
  });
}

}  // namespace
}  // namespace allfold::bootstrap
