// A connection that carries messages and never blocks, however slow its peer is.
#ifndef ALLFOLD_CORE_BOOTSTRAP_LINK_H_
#define ALLFOLD_CORE_BOOTSTRAP_LINK_H_

#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "core/bootstrap/message.h"
#include "core/bootstrap/socket.h"

namespace allfold::bootstrap {

// An encoded message, which many links can queue without a copy each.
using Frame = std::shared_ptr<const std::string>;
Frame MakeFrame(const Message& message);

class Link {
 public:
  // A link that has ended.
  Link() = default;
  // Starts to connect.
  explicit Link(const Endpoint& endpoint);
  explicit Link(Socket socket) : socket_(std::move(socket)) {}

  // Writes what fits and queues the rest. A link that has ended drops it.
  void Send(const Frame& frame);
  void Send(const Message& message) { Send(MakeFrame(message)); }

  void Watch(Poller& poller) const { poller.Add(socket_.fd(), backlogged()); }

  // Writes and reads what it can.
  void Pump();
  void Pump(const Poller& poller) {
    if (poller.Ready(socket_.fd())) Pump();
  }

  // Messages that arrived before the link ended are still delivered.
  std::optional<Message> Next();

  // Ends the link with a peer that has said goodbye, or closed it. An orderly close would hold a
  // port for a minute, and a program that makes many groups would run out of them.
  void Reset();

  void Trust() { parser_.Trust(); }

  const Socket& socket() const { return socket_; }
  bool ended() const { return !socket_.valid(); }
  bool backlogged() const { return !queue_.empty(); }

  // Whether the peer's kernel has all that was sent.
  bool delivered() const {
    return !ended() && error_ == 0 && !backlogged() && !socket_.HasBytesInFlight();
  }

  // The first errno, or 0 if there was none.
  int error() const { return error_; }

 private:
  void Flush();
  void End();

  Socket socket_;
  Parser parser_;
  std::list<Frame> queue_;
  size_t written_ = 0;  // Of the first frame.
  int error_ = 0;
};

// Closes links so that what was sent on them arrives. It waits for the peers' kernels and not for
// the peers, and for half a second at most.
void CloseAll(std::span<Link> links);

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_LINK_H_
