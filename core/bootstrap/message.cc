#include "core/bootstrap/message.h"

#include <bit>
#include <cstring>

#include "core/base/parse.h"
#include "core/bootstrap/channel.h"

namespace allfold::bootstrap {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kMaxFields = kMaxWorldSize + 1;
constexpr size_t kMaxFrame = kMaxFields * (kMaxContribution + 16);
constexpr size_t kMaxFailureText = 4096;

template <typename T>
void Put(T value, std::string& out) {
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <typename T>
bool Take(std::string_view& in, T& value) {
  if (in.size() < sizeof value) return false;
  in.copy(reinterpret_cast<char*>(&value), sizeof value);
  in.remove_prefix(sizeof value);
  return true;
}

std::optional<Message> Decode(std::string_view body) {
  Message message;
  uint32_t count = 0;
  if (!Take(body, message.kind) || !Take(body, count) || count > kMaxFields) return std::nullopt;
  while (message.numbers.size() < count) {
    if (!Take(body, message.numbers.emplace_back())) return std::nullopt;
  }
  while (!body.empty()) {
    uint32_t size = 0;
    if (!Take(body, size) || size > body.size() || message.parts.size() == kMaxFields) {
      return std::nullopt;
    }
    message.parts.emplace_back(body.substr(0, size));
    body.remove_prefix(size);
  }
  return message;
}

}  // namespace

std::string Encode(const Message& message) {
  std::string frame(sizeof(uint32_t), '\0');
  Put(message.kind, frame);
  Put(static_cast<uint32_t>(message.numbers.size()), frame);
  for (const int64_t number : message.numbers) Put(number, frame);
  for (const std::string& part : message.parts) {
    Put(static_cast<uint32_t>(part.size()), frame);
    frame += part;
  }
  const auto size = static_cast<uint32_t>(frame.size() - sizeof(uint32_t));
  std::memcpy(frame.data(), &size, sizeof size);
  return frame;
}

Message FailureMessage(const Error& error) {
  return {Kind::kFailure,
          {static_cast<int64_t>(error.code()), error.rank()},
          {PlainText(error.what(), kMaxFailureText)}};
}

Error FailureOf(const Message& message) {
  const int64_t code = message.Number(0);
  const int64_t rank = message.Number(1);
  const bool known = code >= static_cast<int64_t>(ErrorCode::kInvalidArgument) &&
                     code <= static_cast<int64_t>(ErrorCode::kInternal);
  return {known ? static_cast<ErrorCode>(code) : ErrorCode::kInternal,
          PlainText(message.Part(0), kMaxFailureText),
          rank >= 0 && rank < kMaxWorldSize ? static_cast<int>(rank) : kNoRank};
}

void Parser::Trust() { limit_ = kMaxFrame; }

void Parser::Feed(std::string_view bytes) {
  if (broken_) return;
  buffer_.erase(0, consumed_);
  consumed_ = 0;
  buffer_ += bytes;
}

std::optional<Message> Parser::Next() {
  std::string_view rest = std::string_view(buffer_).substr(consumed_);
  uint32_t size = 0;
  if (broken_ || !Take(rest, size)) return std::nullopt;
  broken_ = size > limit_;
  if (broken_ || rest.size() < size) return std::nullopt;
  std::optional<Message> message = Decode(rest.substr(0, size));
  broken_ = !message;
  consumed_ += sizeof size + size;
  if (consumed_ == buffer_.size()) {
    std::string().swap(buffer_);  // An idle connection holds no memory.
    consumed_ = 0;
  }
  return message;
}

}  // namespace allfold::bootstrap
