#include "core/bootstrap/letters.h"

#include <cerrno>
#include <utility>

#include "core/bootstrap/crypto.h"

namespace allfold::bootstrap {
namespace {

constexpr size_t kMaxAtOnce = 64;
constexpr std::chrono::milliseconds kPollPeriod(2);  // No event tells of an acknowledgement.

std::string SealOf(std::string_view frame, const Credentials& credentials) {
  return Hmac(credentials.key, "letter" + std::string(frame));
}

}  // namespace

Frame Seal(const Message& message, const Credentials& credentials) {
  const std::string frame = Encode(message);
  return MakeFrame({Kind::kLetter, {}, {SealOf(frame, credentials), frame}});
}

std::optional<Message> Unseal(const Message& letter, const Credentials& credentials) {
  if (!SameSecret(letter.Part(0), SealOf(letter.Part(1), credentials))) return std::nullopt;
  Parser parser;
  parser.Feed(letter.Part(1));
  return parser.Next();
}

Clock::time_point Outbox::next_timer() const {
  return empty() ? kNever : Clock::now() + kPollPeriod;
}

void Outbox::Advance() {
  sending_.remove_if(Follow);
  while (!waiting_.empty() && sending_.size() < kMaxAtOnce) {
    Attempt attempt{waiting_.front(), {}};
    try {
      attempt.link = Link(attempt.letter.address);
    } catch (const Error&) {
      if (!sending_.empty()) return;
      waiting_.clear();
      throw;
    }
    waiting_.pop_front();
    attempt.link.Send(attempt.letter.frame);
    if (!Follow(attempt)) sending_.push_back(std::move(attempt));
  }
}

bool Outbox::Follow(Attempt& attempt) {
  Link& link = attempt.link;
  if (link.delivered() || attempt.stopwatch.Elapsed() >= kTimeToDeliver) return true;
  link.Pump();
  if (!link.ended()) return false;
  if (link.error() != 0 && link.error() != ECONNRESET && link.error() != EPIPE) return true;
  // A crowded gate may have dropped the connection first. A second copy does no harm.
  link = {};
  link = Link(attempt.letter.address);
  link.Send(attempt.letter.frame);
  return false;
}

}  // namespace allfold::bootstrap
