// What travels between ranks, and its encoding.
//
// A frame is a 32-bit length and then that many bytes: the kind (8 bits), how many numbers follow
// (32), the numbers (64 each), and to its end the parts, each a 32-bit length and its bytes. All
// are little-endian. Every protocol version keeps this layout, the kinds up to kFailure and the
// first two numbers of kHello, so that ranks of two versions can tell each other that they differ.
#ifndef ALLFOLD_CORE_BOOTSTRAP_MESSAGE_H_
#define ALLFOLD_CORE_BOOTSTRAP_MESSAGE_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/error.h"

namespace allfold::bootstrap {

// Covers all that ranks exchange, the layout of shared memory included.
inline constexpr int64_t kProtocolVersion = 2;

// Each comment gives the numbers, then the parts.
enum class Kind : uint8_t {
  kChallenge = 1,  // ; "allfold", nonce
  kResponse,       // ; nonce, the dialler's proof
  kProof,          // ; the gate's proof
  kDenied,         // ;
  kHello,          // version, rank, world size, nanoseconds left to wait, timeout;
  kFailure,        // code, rank; message
  kWelcome,        // whether ranks came to several addresses; nonce, the link's two ends, listener
  kPeer,           // the sender's rank;
  kLetter,         // ; seal, a frame
  kContribution,   // whether the sender waits for the result; topic, bytes
  kResult,         // ; each rank's bytes
  kOverdue,        // step, the timeout in nanoseconds;
  kGoodbye,        // the sender's rank, its count of calls;
  kDeparture,      // another rank's goodbye, passed on
  kSurvey,         // serial number, patience in nanoseconds;
  kSurveying,      // serial number;
  kPing,           // round;
  kProgress,       // round, progress;
  kFindings,       // serial number, each rank's progress; a '1' for each rank that answered
  kRollCall,    // whether it asks for an answer, round, nanoseconds left; address, suspects, list
  kLeftOut,     // ; a '1' for each survivor, once they are known
  kNoQuorum,    // how many ranks were present;
  kSuccession,  // each survivor's rank; each survivor's address
};

struct Message {
  Kind kind = Kind::kDenied;
  std::vector<int64_t> numbers{};
  std::vector<std::string> parts{};

  // A field that the sender left out reads as -1, or as empty.
  int64_t Number(size_t index) const { return index < numbers.size() ? numbers[index] : -1; }
  std::string_view Part(size_t index) const {
    return index < parts.size() ? std::string_view(parts[index]) : std::string_view();
  }

  bool operator==(const Message&) const = default;
};

std::string Encode(const Message& message);

Message FailureMessage(const Error& error);
Error FailureOf(const Message& message);

// Cuts a byte stream into messages. It never allocates on the word of a length field.
class Parser {
 public:
  // Frames must be short until the peer has proved who it is. A letter with a failure fits.
  static constexpr size_t kStrangerLimit = 4608;

  void Trust();
  void Feed(std::string_view bytes);

  // The next whole message, if there is one and the stream is not broken.
  std::optional<Message> Next();

  // Whether Next has met a malformed or oversized frame.
  bool broken() const { return broken_; }

 private:
  std::string buffer_;
  size_t consumed_ = 0;
  size_t limit_ = kStrangerLimit;
  bool broken_ = false;
};

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_MESSAGE_H_
