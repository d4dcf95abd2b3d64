// Every collective is one of two movements, Share or Scatter, and a step that consumes what
// arrives. Both cut the message into pieces that fit a slot, so that data is still in cache when
// it is consumed, and neither copies the data that a rank keeps for itself.
//
// A rank whose buffers are symmetric offers their place in the first round, and no data. If every
// sender did, all ranks read the data where it is. If only some did, all start again with no
// offers.
#include "core/backends/host/collectives.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <span>

#include "core/backends/host/outputs.h"

namespace allfold::host {
namespace {

static_assert(kMaxWorldSize <= kMaxSources);

// Below this, the copy is quicker than the further round that reading in place takes.
constexpr size_t kMinDirectBytes = size_t{16} << 10;
// Of each rank's part between two rounds, so that the timeout still bounds a step and not a call.
constexpr size_t kDirectStepBytes = size_t{4} << 20;

struct Offer {
  Windows::Place input;
  Windows::Place output;  // Of an all-reduce.
};

size_t RoundUpToLine(size_t bytes) { return (bytes + kLineBytes - 1) / kLineBytes * kLineBytes; }

// A buffer as one part for each rank. The last parts may be short or empty.
struct Parts {
  Parts(const Exchange& exchange, size_t total_bytes, size_t part_bytes)
      : total(total_bytes),
        part(part_bytes),
        stride(exchange.capacity() / exchange.size() / kLineBytes * kLineBytes),
        piece(std::min(RoundUpToLine(part), stride)) {}

  size_t Start(int rank, size_t offset) const { return std::min(rank * part + offset, total); }
  size_t Bytes(int rank, size_t offset) const {
    return Start(rank, std::min(offset + piece, part)) - Start(rank, offset);
  }

  size_t total;
  size_t part;
  // A slot has a place for each rank. They are far apart, or a core that reads ahead would take
  // lines from the next one's rank.
  size_t stride;
  size_t piece;
};

class Runner {
 public:
  Runner(Exchange& exchange, Isa isa, const Call& call, Algorithm algorithm)
      : exchange_(exchange),
        isa_(isa),
        call_(call),
        algorithm_(algorithm),
        rank_(exchange.rank()),
        size_(exchange.size()),
        sends_(call.shape.Sends(rank_)),
        receives_(call.shape.Receives(rank_)),
        bytes_(InputBytes(call.shape, size_)),
        input_(static_cast<const std::byte*>(call.input)),
        output_(static_cast<std::byte*>(call.output)) {}

  bool Run(const Windows* windows) {
    if (bytes_ == 0) {
      Barrier();
      return false;
    }
    if (const std::optional<Offer> offer = MakeOffer(windows)) {
      Begin(sizeof(Offer), /*offers=*/true);
      std::memcpy(exchange_.Outbox(), &*offer, sizeof(Offer));
      exchange_.Round();
    } else {
      Staged();
    }
    const bool direct = exchange_.offered() == Senders();
    if (direct) {
      Direct(*windows);
    } else if (exchange_.offered() != 0) {
      Staged();
    }
    if (call_.shape.traits().epilogue == Epilogue::kRmsNorm) Normalize(isa_, call_);
    return direct;
  }

 private:
  void Begin(size_t bytes, bool offers = false) {
    exchange_.Begin(Sign(call_.shape), algorithm_, bytes, offers);
  }

  // False if some rank has made an offer, and so no data has come.
  bool Round() {
    exchange_.Round();
    return exchange_.offered() == 0;
  }

  uint64_t Senders() const {
    if (call_.shape.traits().from_root) return uint64_t{1} << call_.shape.root;
    return ~uint64_t{0} >> (kMaxWorldSize - size_);
  }

  bool ReducesWhole() const {
    return call_.shape.traits().reduces && !call_.shape.traits().scatters;
  }

  void Consume(const Piece& piece) const {
    if (!receives_) return;
    call_.shape.traits().reduces ? Fold(piece, output_ + piece.offset)
                                 : SetSideBySide(call_, piece);
  }

  void Staged() {
    if (ReducesWhole() && algorithm_ != Algorithm::kOneShot && size_ > 1) return TwoShotReduce();
    if (!call_.shape.traits().scatters) return Share();
    Scatter(Parts(exchange_, bytes_, bytes_ / size_), [&](const Piece& piece) { Consume(piece); });
  }

  std::optional<Offer> MakeOffer(const Windows* windows) const {
    if (bytes_ < kMinDirectBytes || windows == nullptr || size_ == 1 || !sends_) return {};
    // To share out its additions, a reduction to a root would need an output on every rank.
    if (ReducesWhole() && call_.shape.traits().to_root) return {};
    if (ReducesWhole() && algorithm_ == Algorithm::kOneShot) return {};  // It has only one round.
    const auto input = windows->Find(input_, bytes_);
    if (!input) return {};
    if (!ReducesWhole()) return Offer{*input, {}};
    const auto output = windows->Find(output_, bytes_);
    if (!output) return {};
    return Offer{*input, *output};
  }

  // In place, a rank writes only bytes that no peer reads, or that all have finished reading.
  void Direct(const Windows& windows) {
    Begin(sizeof(Offer));
    std::array<const std::byte*, kMaxWorldSize> inputs{};
    std::array<const std::byte*, kMaxWorldSize> outputs{};
    inputs[rank_] = input_;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_ || !call_.shape.Sends(peer)) continue;
      Offer offer;
      std::memcpy(&offer, exchange_.Inbox(peer), sizeof(Offer));
      inputs[peer] = windows.Resolve(peer, offer.input);
      if (ReducesWhole()) outputs[peer] = windows.Resolve(peer, offer.output);
    }
    const auto sources_at = [&](size_t start) {
      for (int peer = 0; peer < size_; ++peer) {
        sources_[peer] = inputs[peer] == nullptr ? nullptr : inputs[peer] + start;
      }
      return std::span(sources_).first(size_);
    };

    if (!ReducesWhole()) {
      const size_t part = PartBytes(call_.shape, size_);
      const size_t start = call_.shape.traits().scatters ? rank_ * part : 0;
      for (size_t offset = 0; offset < part; offset += kDirectStepBytes) {
        if (offset != 0) exchange_.Round();
        Consume({sources_at(start + offset), offset, std::min(kDirectStepBytes, part - offset)});
      }
      return exchange_.RoundAfterReading();
    }
    Parts parts(exchange_, bytes_, ShardBytes());
    parts.piece = kDirectStepBytes;
    for (size_t offset = 0; offset < parts.part; offset += parts.piece) {
      const size_t start = parts.Start(rank_, offset);
      Fold({sources_at(start), offset, parts.Bytes(rank_, offset)}, output_ + start);
      exchange_.Round();
      for (int step = 1; step < size_; ++step) {
        const int peer = (rank_ + step) % size_;
        const size_t at = parts.Start(peer, offset);
        Copy(outputs[peer] + at, parts.Bytes(peer, offset), output_ + at);
      }
    }
    exchange_.RoundAfterReading();
  }

  size_t ShardBytes() const { return RoundUpToLine((bytes_ + size_ - 1) / size_); }

  // Shows the whole input of each sender to all.
  void Share() {
    const bool posts = sends_ && size_ > 1 && !(call_.shape.traits().to_root && receives_);
    const size_t piece = std::min(bytes_, exchange_.capacity());
    Begin(piece);
    for (size_t offset = 0; offset < bytes_; offset += piece) {
      const size_t bytes = std::min(piece, bytes_ - offset);
      const std::byte* const own = sends_ ? input_ + offset : nullptr;
      if (posts) Copy(own, bytes, exchange_.Outbox());
      if (!Round()) return;
      Consume({Sources(0, own), offset, bytes});
    }
  }

  // Shows part r of each rank's input to rank r. A rank's own place in its outbox stays free.
  template <typename Step>
  void Scatter(const Parts& parts, Step consume) {
    Begin(size_ * parts.stride);
    for (size_t offset = 0; offset < parts.part; offset += parts.piece) {
      for (int peer = 0; peer < size_ && sends_; ++peer) {
        if (peer == rank_) continue;
        Copy(input_ + parts.Start(peer, offset), parts.Bytes(peer, offset),
             exchange_.Outbox() + peer * parts.stride);
      }
      if (!Round()) return;
      const std::byte* const own = sends_ ? input_ + parts.Start(rank_, offset) : nullptr;
      consume(Piece{Sources(rank_ * parts.stride, own), offset, parts.Bytes(rank_, offset)});
    }
  }

  std::span<const std::byte* const> Sources(size_t inbox_offset, const std::byte* own) {
    for (int peer = 0; peer < size_; ++peer) sources_[peer] = exchange_.Inbox(peer) + inbox_offset;
    sources_[rank_] = own;
    return std::span(sources_).first(size_);
  }

  void Fold(const Piece& piece, std::byte* output, std::span<std::byte* const> copies = {}) const {
    Reduce(isa_, call_.shape.dtype, call_.shape.op, piece.sources, piece.bytes, output, copies);
  }

  void Barrier() {
    Begin(0);
    exchange_.Round();
  }

  // Each reduced piece is the answer to its terms, and is gathered in the round that scatters the
  // next, so n pieces take n + 1 rounds. In place, a piece of the input is overwritten only after
  // it was sent.
  void TwoShotReduce() {
    const Parts parts(exchange_, bytes_, ShardBytes());
    size_t reduced_offset = 0;
    const auto gather = [&] {
      for (int step = 1; step < size_ && receives_; ++step) {
        const int peer = (rank_ + step) % size_;
        Copy(exchange_.Outbox() + peer * parts.stride, parts.Bytes(peer, reduced_offset),
             output_ + parts.Start(peer, reduced_offset));
      }
    };
    Scatter(parts, [&](const Piece& piece) {
      std::array<std::byte*, kMaxWorldSize> answers;
      size_t count = 0;
      for (int peer = 0; peer < size_; ++peer) {
        if (peer == rank_ || !call_.shape.Receives(peer)) continue;
        answers[count++] = exchange_.Inbox(peer) + rank_ * parts.stride;
      }
      receives_ ? Fold(piece, output_ + parts.Start(rank_, piece.offset), {answers.data(), count})
                : Fold(piece, answers[0]);
      if (piece.offset != 0) gather();  // Just before the next piece goes to the same lines.
      reduced_offset = piece.offset;
    });
    if (exchange_.offered() != 0) return;
    exchange_.Round();
    gather();
  }

  Exchange& exchange_;
  Isa isa_;
  const Call& call_;
  Algorithm algorithm_;
  int rank_;
  int size_;
  bool sends_;
  bool receives_;
  size_t bytes_;  // Of the input.
  const std::byte* input_;
  std::byte* output_;
  std::array<const std::byte*, kMaxWorldSize> sources_;
};

}  // namespace

bool RunCollective(Exchange& exchange, Isa isa, const Call& call, Algorithm algorithm,
                   const Windows* windows) {
  return Runner(exchange, isa, call, algorithm).Run(windows);
}

}  // namespace allfold::host
