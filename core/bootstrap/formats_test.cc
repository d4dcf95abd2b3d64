#include <random>

#include "core/bootstrap/crypto.h"
#include "core/bootstrap/expectations.h"
#include "core/bootstrap/fuzz.h"
#include "core/bootstrap/message.h"
#include "core/bootstrap/unique_id.h"

namespace allfold::bootstrap {
namespace {

using enum ErrorCode;

TEST(CryptoTest, MatchesTheExamplesOfFips180) {
  EXPECT_EQ(Hex(Sha256("")), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(Hex(Sha256("abc")), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_EQ(Hex(Sha256("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq")),
            "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
  EXPECT_EQ(Hex(Sha256(std::string(1000000, 'a'))),
            "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
}

TEST(CryptoTest, MatchesTheExamplesOfRfc4231) {
  EXPECT_EQ(Hex(Hmac(std::string(20, '\x0b'), "Hi There")),
            "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7");
  EXPECT_EQ(Hex(Hmac("Jefe", "what do ya want for nothing?")),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
  EXPECT_EQ(
      Hex(Hmac(std::string(131, '\xaa'), "Test Using Larger Than Block-Size Key - Hash Key First")),
      "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54");
}

TEST(MessageTest, TheLayoutIsFixed) {
  EXPECT_EQ(Hex(Encode({Kind::kFailure, {-2}, {"hi"}})),
            "130000000601000000feffffffffffffff020000006869");
}

TEST(MessageTest, LongFramesNeedTrustAndHaveALimit) {
  const Message message{Kind::kResult, {1, 2}, {"", std::string(Parser::kStrangerLimit, 'x')}};
  Parser stranger;
  stranger.Feed(Encode(message).substr(0, 4));
  EXPECT_TRUE(!stranger.Next() && stranger.broken());
  Parser peer;
  peer.Trust();
  peer.Feed(Encode(message) + "\xff\xff\xff\x7f");
  EXPECT_TRUE(peer.Next() == message);
  EXPECT_TRUE(!peer.Next() && peer.broken());
}

TEST(UniqueIdTest, KeepsItsAddressAndHasANewSecret) {
  const Invitation named = DecodeId(GenerateUniqueId(" head.example : 65535 "));
  EXPECT_EQ(named.address.host, "head.example");
  EXPECT_EQ(named.address.port, 65535);
  EXPECT_EQ(DecodeId(GenerateUniqueId("[fe80::1]:9")).address.host, "fe80::1");
  EXPECT_NE(DecodeId(GenerateUniqueId("127.0.0.1")).address.port, 0);
  EXPECT_NE(DecodeId(GenerateUniqueId("")).secret, named.secret);
  for (const char* bad : {":1", "a:", "a:0", "a:65536", "a:b", "[::1", "[::1]5", "tcp://a:1"}) {
    ExpectError(kInvalidArgument, kNoRank, "host:port", [&] { GenerateUniqueId(bad); });
  }
}

TEST(UniqueIdTest, EveryFlippedBitIsNoticed) {
  const UniqueId id = EncodeId({std::string(kSecretSize, 's'), {"head", 80}});
  for (size_t bit = 0; bit < 8 * id.size(); ++bit) {
    UniqueId damaged = id;
    damaged[bit / 8] ^= 1 << bit % 8;
    ExpectError(kInvalidArgument, kNoRank, "damaged", [&] { DecodeId(damaged); });
  }
}

TEST(FuzzTest, MutatedMessagesAndIdsKeepTheInvariants) {
  const UniqueId id = EncodeId({std::string(kSecretSize, 's'), {"head", 80}});
  const std::vector<std::string> seeds = {
      std::string(id.begin(), id.end()),
      Encode({Kind::kHello, {1, 2, 3}, {"address"}}) + Encode({Kind::kLeftOut}) +
          Encode({Kind::kResult, {}, {"", std::string(300, 'x')}}),
      Encode(FailureMessage({kTimeout, "late", 3}))};
  std::mt19937 random(1);
  for (int round = 0; round < 3000; ++round) {
    std::string input = seeds[round % seeds.size()];
    for (uint32_t edits = random() % 4; edits > 0 && !input.empty(); --edits) {
      const size_t at = random() % input.size();
      const size_t removed = random() % 3;
      const size_t added = random() % 3;
      input.replace(at, removed, added, static_cast<char>(random()));
    }
    ASSERT_EQ(LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(input.data()), input.size()),
              0);
  }
}

}  // namespace
}  // namespace allfold::bootstrap
