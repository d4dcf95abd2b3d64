#include "core/bootstrap/link.h"

#include <array>
#include <cerrno>

namespace allfold::bootstrap {
namespace {

constexpr int kReadsInOnePump = 64;  // So that one busy peer cannot starve the others.
constexpr std::chrono::milliseconds kLinger(500);
constexpr std::chrono::milliseconds kLingerPoll(2);  // No event tells of an acknowledgement.

}  // namespace

Frame MakeFrame(const Message& message) { return std::make_shared<std::string>(Encode(message)); }

Link::Link(const Endpoint& endpoint) { socket_ = Socket::Connect(endpoint, error_); }

void Link::Send(const Frame& frame) {
  if (ended()) return;
  queue_.push_back(frame);
  Flush();
}

void Link::Flush() {
  while (!queue_.empty()) {
    const std::string& frame = *queue_.front();
    const ssize_t sent =
        send(socket_.fd(), frame.data() + written_, frame.size() - written_, MSG_NOSIGNAL);
    if (sent < 0) {
      if (errno == EAGAIN) return;
      // Only reading ends the link: the peer's last words may be waiting.
      if (error_ == 0) error_ = errno;
      queue_.clear();
      written_ = 0;
      return;
    }
    written_ += sent;
    if (written_ == frame.size()) {
      queue_.pop_front();
      written_ = 0;
    }
  }
}

void Link::Pump() {
  Flush();
  std::array<char, 16384> buffer;
  for (int i = 0; i < kReadsInOnePump && !ended(); ++i) {
    const ssize_t got = recv(socket_.fd(), buffer.data(), buffer.size(), 0);
    if (got < 0 && errno == EAGAIN) return;
    if (got < 0 && error_ == 0) error_ = errno;
    if (got > 0) {
      parser_.Feed({buffer.data(), static_cast<size_t>(got)});
    } else {
      Reset();
    }
  }
}

std::optional<Message> Link::Next() {
  std::optional<Message> message = parser_.Next();
  if (parser_.broken()) {
    error_ = EPROTO;
    End();
  }
  return message;
}

void Link::Reset() {
  const linger at_once{1, 0};
  if (!ended()) setsockopt(socket_.fd(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  End();
}

void Link::End() {
  socket_ = {};
  queue_.clear();
}

// Closing a TCP socket resets it if input is unread or comes later, and a reset discards the output
// that the peer has not acknowledged.
void CloseAll(std::span<Link> links) {
  const Clock::time_point deadline = Clock::now() + kLinger;
  for (bool waiting = true; waiting;) {
    waiting = false;
    Poller poller;
    for (Link& link : links) {
      link.Pump();
      while (const std::optional<Message> message = link.Next()) {
        if (message->kind == Kind::kGoodbye) link.Reset();
      }
      if (link.ended()) continue;
      if (Clock::now() < deadline && (link.backlogged() || link.socket().HasBytesInFlight())) {
        link.Watch(poller);
        waiting = true;
      } else {
        link = {};
      }
    }
    if (waiting) poller.Wait(kLingerPoll);
  }
}

}  // namespace allfold::bootstrap
