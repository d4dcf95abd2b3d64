// A call is cut into pieces that fit a parcel. Each piece is posted before the one ahead of it is
// consumed, so the network works while the rank does, and a rank is never more than three parcels
// ahead of a peer that has posted as much.
//
// In a call's first round each rank sends every peer a parcel, if need be an empty one, and checks
// all of theirs before it reads any data. So no mismatch passes, and no rank leaves a call before
// all have entered it.
#include "core/backends/ucx/collectives.h"

#include <algorithm>
#include <exception>
#include <optional>
#include <span>

#include "core/backends/host/outputs.h"

namespace allfold::ucx {
namespace {

using Bytes = std::span<const std::byte>;

constexpr Lane kLane = Lane::kRounds;

template <typename Function>
class ReaderOf final : public Reader {
 public:
  explicit ReaderOf(Function function) : function_(function) {}
  bool Read(const Label& label, Bytes data) noexcept override {
    try {
      return function_(label, data);
    } catch (...) {  // It must not pass through UCX.
      error_ = std::current_exception();
      return true;
    }
  }

  void Check() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  Function function_;
  std::exception_ptr error_;
};

}  // namespace

class Collectives::Runner {
 public:
  Runner(Collectives& owner, const Call& call, Algorithm algorithm)
      : links_(owner.links_),
        waiter_(owner.waiter_),
        sources_(owner.sources_),
        isa_(owner.isa_),
        call_(call),
        shape_(call.shape),
        traits_(shape_.traits()),
        signature_(Sign(shape_)),
        algorithm_(algorithm),
        rank_(owner.rank_),
        size_(static_cast<int>(sources_.size())),
        bytes_(InputBytes(shape_, size_)),
        sharded_(algorithm != Algorithm::kOneShot && !traits_.scatters &&
                 (traits_.reduces || traits_.from_root)),
        part_(sharded_ ? (bytes_ + size_ * kLineBytes - 1) / (size_ * kLineBytes) * kLineBytes
                       : PartBytes(shape_, size_)),
        piece_(links_.capacity(kLane)),
        input_(static_cast<const std::byte*>(call.input)),
        output_(static_cast<std::byte*>(call.output)) {}

  void Run() {
    Distribute(0);
    size_t offset = 0;
    do {
      // In place, what is consumed next overwrites what was posted last.
      Settle();
      if (offset + piece_ < part_) Distribute(offset + piece_);
      sharded_ ? FoldShard(offset) : Deliver(offset);
      if (sharded_ && offset != 0) GatherShards(offset - piece_);
      offset += piece_;
    } while (offset < part_);
    if (sharded_) GatherShards(offset - piece_);
    Settle();
    if (traits_.epilogue == Epilogue::kRmsNorm && bytes_ != 0) host::Normalize(isa_, call_);
  }

 private:
  // The piece at `offset` of the part for `rank`. The last shards may be short or empty.
  size_t Start(int rank, size_t offset) const {
    return std::min((sharded_ || traits_.scatters ? rank * part_ : 0) + offset, bytes_);
  }
  size_t Length(int rank, size_t offset) const {
    return Start(rank, std::min(offset + piece_, part_)) - Start(rank, offset);
  }

  // What `sender` sends to `rank` of that piece.
  size_t Dealt(int sender, int rank, size_t offset) const {
    return shape_.Sends(sender) && (sharded_ || shape_.Receives(rank)) ? Length(rank, offset) : 0;
  }
  // Whether the rank needs the others' shards. A root that sends has them already.
  bool Gathers(int rank) const {
    return shape_.Receives(rank) && !(traits_.from_root && shape_.Sends(rank));
  }

  void Distribute(size_t offset) {
    Post(offset == 0, [&](int peer) {
      const size_t bytes = Dealt(rank_, peer, offset);
      return bytes != 0 ? Bytes(input_ + Start(peer, offset), bytes) : Bytes();
    });
  }

  // Shows `consume` the piece that each sender has for this rank, unless there is none.
  template <typename Consume>
  void Collect(size_t offset, const Consume& consume) {
    const auto expected = [&](int peer) { return Dealt(peer, rank_, offset); };
    const size_t bytes = expected(traits_.from_root ? shape_.root : rank_);
    sources_[rank_] = shape_.Sends(rank_) ? input_ + Start(rank_, offset) : nullptr;
    Await(offset == 0, expected, [&] {
      if (bytes != 0) consume(host::Piece{sources_, offset, bytes});
    });
    Release(offset == 0, expected);
  }

  void Deliver(size_t offset) {
    Collect(offset, [&](const host::Piece& piece) {
      if (traits_.reduces) {
        host::Reduce(isa_, shape_.dtype, shape_.op, piece.sources, piece.bytes, output_ + offset);
      } else {
        host::SetSideBySide(call_, piece);
      }
    });
  }

  void FoldShard(size_t offset) {
    std::byte* const shard =
        shape_.Receives(rank_) ? output_ + Start(rank_, offset) : links_.scratch();
    Collect(offset, [&](const host::Piece& piece) {
      if (traits_.reduces) {
        host::Reduce(isa_, shape_.dtype, shape_.op, piece.sources, piece.bytes, shard);
      } else {
        host::Copy(piece.sources[shape_.root], piece.bytes, shard);
      }
    });
    Post(false, [&](int peer) { return Bytes(shard, Gathers(peer) ? Length(rank_, offset) : 0); });
  }

  void GatherShards(size_t offset) {
    if (!shape_.Receives(rank_)) return;
    const auto expected = [&](int peer) { return Gathers(rank_) ? Length(peer, offset) : 0; };
    Await(false, expected, [&] {
      for (int peer = 0; peer < size_; ++peer) {
        if (peer == rank_) continue;
        const size_t start = Start(peer, offset);
        host::Copy(Gathers(rank_) ? sources_[peer] : input_ + start, Length(peer, offset),
                   output_ + start);
      }
    });
    Release(false, expected);
  }

  // After the first round, these three leave out the parcels that would be empty.
  template <typename DataFor>
  void Post(bool first, const DataFor& data_for) {
    waiter_.ForEachPeer([&](int peer) {
      const Bytes data = data_for(peer);
      if (data.empty() && !first) return true;
      if (!links_.HasRoom(peer, kLane, data.size())) return false;
      links_.Write(peer, kLane, signature_, algorithm_, data);
      return true;
    });
  }

  // Calls `use` once `sources_` has all the peers' data. The last to come may be read in UCX's own
  // buffer, which saves a copy.
  template <typename Expected, typename Use>
  void Await(bool first, const Expected& expected, const Use& use) {
    bool agreed = true;
    bool used = false;
    const auto fits = [&](int peer, const Signature& signature, Algorithm algorithm, size_t bytes) {
      return signature_.AgreesWith(signature) && algorithm == algorithm_ && bytes == expected(peer);
    };
    ReaderOf reader([&](const Label& label, Bytes data) {
      const auto peer = static_cast<int>(label.source);
      if (used || !agreed || !waiter_.LacksOnly(peer) ||
          !fits(peer, label.signature, static_cast<Algorithm>(label.algorithm), data.size())) {
        return false;
      }
      sources_[peer] = data.data();
      use();
      return used = true;
    });
    const auto attempt = [&](int peer) {
      if (!first && expected(peer) == 0) return true;
      const Parcel* const parcel = links_.Front(peer, kLane);
      if (parcel == nullptr) return false;
      agreed = agreed && fits(peer, parcel->signature, parcel->algorithm, parcel->bytes);
      sources_[peer] = parcel->data();
      return true;
    };
    waiter_.ForEachPeer(attempt, &reader);
    reader.Check();
    if (!agreed) FailMismatch();
    if (!used) use();
  }

  template <typename Expected>
  void Release(bool first, const Expected& expected) {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_ && (first || expected(peer) != 0)) links_.Release(peer, kLane);
    }
  }

  void Settle() {
    waiter_.ForEachPeer([&](int peer) { return links_.IsSettled(peer, kLane); });
  }

  [[noreturn]] void FailMismatch() const {
    std::vector<std::optional<Signature>> calls(size_);
    calls[rank_] = signature_;
    bool agreed = true;
    for (int peer = 0; peer < size_; ++peer) {
      const Parcel* const parcel = links_.Front(peer, kLane);
      if (parcel == nullptr) continue;
      calls[peer] = parcel->signature;
      agreed = agreed && signature_.AgreesWith(parcel->signature);
    }
    if (!agreed) waiter_.Fail(MismatchError(rank_, calls));
    waiter_.Fail(
        {ErrorCode::kMismatch,
         "the ranks chose different algorithms for one call; give every rank the same options"});
  }

  Links& links_;
  Waiter& waiter_;
  std::vector<const std::byte*>& sources_;
  host::Isa isa_;
  const Call& call_;
  const Shape& shape_;
  const Traits& traits_;
  Signature signature_;
  Algorithm algorithm_;
  int rank_;
  int size_;
  size_t bytes_;  // Of the input.
  bool sharded_;  // Whether each rank makes a shard of the result, and passes it on.
  size_t part_;   // What a sender has for one rank.
  size_t piece_;
  const std::byte* input_;
  std::byte* output_;
};

void Collectives::Run(const Call& call, Algorithm algorithm) {
  Runner(*this, call, algorithm).Run();
}

}  // namespace allfold::ucx
