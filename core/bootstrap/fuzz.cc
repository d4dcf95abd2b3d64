#include "core/bootstrap/fuzz.h"

#include <cstdlib>
#include <string>
#include <string_view>

#include "core/bootstrap/crypto.h"
#include "core/bootstrap/message.h"
#include "core/bootstrap/unique_id.h"

namespace allfold::bootstrap {
namespace {

void Require(bool invariant) {
  if (!invariant) std::abort();
}

// The messages in `stream` when it arrives in pieces, encoded again.
std::string Reencode(std::string_view stream, size_t piece, bool trusted) {
  Parser parser;
  if (trusted) parser.Trust();
  std::string accepted;
  for (size_t at = 0; at < stream.size(); at += piece) {
    parser.Feed(stream.substr(at, piece));
    while (const std::optional<Message> message = parser.Next()) {
      const std::string frame = Encode(*message);
      Require(trusted || frame.size() <= sizeof(uint32_t) + Parser::kStrangerLimit);
      Require(FailureOf(*message).rank() < kMaxWorldSize);
      Require(Endpoint(message->Part(0)).size() <= sizeof(sockaddr_storage));
      accepted += frame;
    }
  }
  return accepted;
}

void FuzzParser(std::string_view stream) {
  for (const bool trusted : {false, true}) {
    const std::string accepted = Reencode(stream, stream.size(), trusted);
    Require(stream.starts_with(accepted));
    Require(Reencode(stream, 1 + stream.size() % 7, trusted) == accepted);
  }
}

void Decode(const UniqueId& id) {
  try {
    Require(EncodeId(DecodeId(id)) == id);
  } catch (const Error& error) {
    Require(error.code() == ErrorCode::kInvalidArgument);
  }
}

void FuzzId(std::string_view bytes) {
  UniqueId id{};
  char* const raw = reinterpret_cast<char*>(id.data());
  bytes.copy(raw, id.size());
  Decode(id);
  // No fuzzer guesses a checksum, so the input also runs with the right one.
  Sha256({raw, id.size() - 4}).copy(raw + id.size() - 4, 4);
  Decode(id);
}

}  // namespace
}  // namespace allfold::bootstrap

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  allfold::bootstrap::FuzzParser(input);
  allfold::bootstrap::FuzzId(input);
  return 0;
}
