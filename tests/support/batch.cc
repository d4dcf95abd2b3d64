#include "tests/support/batch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

namespace allfold::multirank {
namespace {

constexpr uint8_t kPoison = 0xa5;
constexpr uint8_t kScribble = 0x5b;
constexpr size_t kGuardBytes = 32;

constexpr std::array kCollectiveNames = {
    "all_reduce", "all_gather",          "reduce_scatter", "broadcast",   "alltoall_transpose",
    "barrier",    "all_reduce_rms_norm", "reduce",         "gather",      "scatter",
    "alltoall",   "all_gatherv",         "alltoallv",      "send_receive"};

bool Reduces(allfold_collective collective) {
  return collective == ALLFOLD_COLLECTIVE_ALL_REDUCE || collective == ALLFOLD_COLLECTIVE_REDUCE ||
         collective == ALLFOLD_COLLECTIVE_REDUCE_SCATTER ||
         collective == ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM;
}

bool Gathers(const Call& call) {
  return call.collective == ALLFOLD_COLLECTIVE_ALL_GATHER ||
         call.collective == ALLFOLD_COLLECTIVE_GATHER;
}

bool HasLetters(const Call& call) { return call.collective >= ALLFOLD_COLLECTIVE_ALL_GATHERV; }

bool HasOutput(const Call& call, int rank) {
  return rank == call.root || (call.collective != ALLFOLD_COLLECTIVE_REDUCE &&
                               call.collective != ALLFOLD_COLLECTIVE_GATHER);
}

Type WeightType(const Call& call) {
  return reference::NormOptions::Numbered(call.norm).float32_weight ? Type::kFloat32 : call.type;
}

size_t RoundUp(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace

void Repeat(const Bytes& tile, Type type, uint64_t first, uint64_t count, uint8_t* to) {
  if (count == 0) return;
  size_t phase = first * SizeOf(type) % tile.size();
  for (size_t left = count * SizeOf(type); left > 0; phase = 0) {
    const size_t bytes = std::min(left, tile.size() - phase);
    std::memcpy(to, tile.data() + phase, bytes);
    to += bytes;
    left -= bytes;
  }
}

Batch::Batch(Comm& comm, Calls calls, Memory* memory)
    : comm_(comm),
      rank_(comm.rank()),
      world_size_(comm.size()),
      memory_(memory == nullptr ? comm.owner().arena() : *memory),
      calls_(std::move(calls)) {
  for (const Call& call : calls_) slots_.push_back(Place(call));
  range_.offset = memory_.Reserve(range_.bytes);
}

Batch::~Batch() { memory_.Release(range_.offset, range_.bytes); }

Batch::Slot Batch::Place(const Call& call) {
  const size_t element = SizeOf(call.type);
  Slot slot;
  slot.route = comm_.RouteOf(call.collective, call.count, call.dtype());
  slot.whole.offset = range_.bytes;
  const auto take_aligned = [&](size_t bytes, size_t unit) {
    const size_t skew = call.misaligned ? reference::Mix(range_.bytes + rank_) % 16 : 0;
    const Span span{.offset = RoundUp(range_.bytes, 16) + kGuardBytes + (16 * (rank_ % 8)) +
                              (skew / unit * unit),
                    .bytes = bytes};
    range_.bytes = span.offset + bytes;
    return span;
  };
  const auto take = [&](size_t bytes) { return take_aligned(bytes, element); };
  const size_t bytes = call.count * element;
  const auto own_part = [&](Span all) { return Span{all.offset + (rank_ * bytes), bytes}; };
  if (!HasOutput(call, rank_)) {
    slot.input = take(bytes);
    slot.output = take(0);
  } else if (HasLetters(call)) {
    slot.letters = call.letters.empty()
                       ? AllPairs(call.collective, world_size_, call.count, call.shares)
                       : Letters(call.letters.begin(), call.letters.end());
    size_t sent = 0;
    size_t received = 0;
    Span own;
    for (const Letter& letter : slot.letters) {
      if (letter.from == rank_ && letter.to == rank_) own = {received, letter.count * element};
      if (letter.from == rank_) sent += letter.count * element;
      if (letter.to == rank_) received += letter.count * element;
    }
    const bool gathers = call.collective == ALLFOLD_COLLECTIVE_ALL_GATHERV;
    slot.output = take(received);
    own.offset += slot.output.offset;
    slot.input = gathers && call.in_place ? own : take(gathers ? own.bytes : sent);
  } else if (call.collective == ALLFOLD_COLLECTIVE_ALLTOALL) {
    slot.input = take(world_size_ * bytes);
    slot.output = take(world_size_ * bytes);
  } else if (Gathers(call)) {
    slot.output = take(world_size_ * bytes);
    slot.input = call.in_place ? own_part(slot.output) : take(bytes);
  } else if (call.collective == ALLFOLD_COLLECTIVE_REDUCE_SCATTER ||
             call.collective == ALLFOLD_COLLECTIVE_SCATTER) {
    slot.input = take(world_size_ * bytes);
    slot.output = call.in_place ? own_part(slot.input) : take(bytes);
  } else if (call.collective != ALLFOLD_COLLECTIVE_BARRIER) {
    const bool in_place = call.in_place && call.collective != ALLFOLD_COLLECTIVE_ALLTOALL_TRANSPOSE;
    slot.input = take(bytes);
    slot.output = in_place ? slot.input : take(bytes);
  }
  if (call.collective == ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM) {
    const auto norm = reference::NormOptions::Numbered(call.norm);
    const size_t weight = SizeOf(WeightType(call));
    slot.residual = take(bytes);
    if (norm.has_residual_output)
      slot.residual_output = call.in_place ? slot.residual : take(bytes);
    if (norm.has_residual_output && call.residual_over_input) slot.residual_output = slot.input;
    slot.weight = take_aligned(call.columns * weight, weight);
    if (norm.quantization != reference::Quantization::kNone) {
      const bool per_row = norm.quantization == reference::Quantization::kPerRow;
      slot.quantized = take_aligned(call.count, 1);
      slot.scales =
          take_aligned((per_row ? call.count / call.columns : 1) * sizeof(float), sizeof(float));
    }
  }
  if (call.overwritten) slot.saved = take(slot.output.bytes);
  range_.bytes = RoundUp(range_.bytes + kGuardBytes, 16);
  slot.whole.bytes = range_.bytes - slot.whole.offset;
  return slot;
}

void Batch::Load(uint64_t seed) {
  Doing(Text(size(), " calls, from ", Describe(0)));
  std::memset(Mirror({}), kPoison, range_.bytes);
  expected_.resize(range_.bytes);
  for (size_t i = 0; i < size(); ++i) Prepare(calls_[i], slots_[i], seed + (3 * i));
  comm_.owner().stream().Copy(Data({}), Mirror({}), range_.bytes);
}

void Batch::Prepare(const Call& call, const Slot& slot, uint64_t seed) {
  const Type type = call.type;
  const size_t element = SizeOf(type);
  const bool unordered =
      Reduces(call.collective) && (slot.route.algorithm == ALLFOLD_ALGORITHM_DELEGATED ||
                                   slot.route.algorithm == ALLFOLD_ALGORITHM_TWO_LEVEL);
  const size_t period =
      HasLetters(call) ? call.period : std::min(call.period, slot.input.bytes / element);
  std::vector<Bytes> tiles = reference::GenerateAll(
      type, period, unordered ? Flavour::kExact : call.flavour, seed, world_size_);
  for (int rank = 0; rank < world_size_ && call.root_alone; ++rank) {
    for (size_t i = 0; i < period && rank != call.root; ++i)
      Store(type, -0.0, tiles[rank].data(), i);
  }
  const auto fill = [&](const Bytes& tile, Span span) {
    Repeat(tile, type, 0, span.bytes / element, Mirror(span));
  };
  fill(tiles[rank_], slot.input);
  const auto norm = reference::NormOptions::Numbered(call.norm);
  if (call.collective == ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM) {
    fill(Generate(type, period, call.flavour, seed + 1, rank_), slot.residual);
    Repeat(Generate(WeightType(call), call.period, Flavour::kOrdinary, seed + 2, rank_),
           WeightType(call), 0, call.columns, Mirror(slot.weight));
    if (norm.quantization == reference::Quantization::kStatic) {
      Store(Type::kFloat32, norm.scale, Mirror(slot.scales), 0);
    }
  }

  const auto expected = [this](Span span) { return expected_.data() + span.offset; };
  std::memcpy(expected(slot.whole), Mirror(slot.whole), slot.whole.bytes);
  uint8_t* output = expected(slot.output);
  if (!HasOutput(call, rank_)) {
    // Nothing may change.
  } else if (HasLetters(call)) {
    std::vector<uint64_t> sent(world_size_);
    for (const auto& [from, to, count] : slot.letters) {
      if (to == rank_) Repeat(tiles[from], type, sent[from], count, output);
      if (to == rank_) output += count * element;
      if (call.collective != ALLFOLD_COLLECTIVE_ALL_GATHERV) sent[from] += count;
    }
  } else if (call.collective == ALLFOLD_COLLECTIVE_SCATTER) {
    Repeat(tiles[call.root], type, rank_ * call.count, call.count, output);
  } else if (Reduces(call.collective)) {
    const bool scatters = call.collective == ALLFOLD_COLLECTIVE_REDUCE_SCATTER;
    Repeat(Reduce(tiles, type, call.op), type, scatters ? rank_ * call.count : 0, call.count,
           output);
  } else if (call.collective == ALLFOLD_COLLECTIVE_BROADCAST) {
    Repeat(tiles[call.root], type, 0, call.count, output);
  } else if (Gathers(call) || call.collective == ALLFOLD_COLLECTIVE_ALLTOALL) {
    for (const Bytes& tile : tiles) {
      Repeat(tile, type, Gathers(call) ? 0 : rank_ * call.count, call.count, output);
      output += call.count * element;
    }
  } else if (call.collective == ALLFOLD_COLLECTIVE_ALLTOALL_TRANSPOSE) {
    const uint64_t rows = call.count / call.columns / world_size_;
    for (uint64_t row = 0; row < rows; ++row) {
      for (const Bytes& tile : tiles) {
        Repeat(tile, type, ((rank_ * rows) + row) * call.columns, call.columns, output);
        output += call.columns * element;
      }
    }
  }
  if (call.collective == ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM) {
    const reference::Normed normed =
        AddRmsNorm({output, output + slot.output.bytes}, Read(slot.residual), Read(slot.weight),
                   type, call.epsilon, norm);
    std::ranges::copy(normed.output, output);
    std::copy_n(normed.residual.begin(), slot.residual_output.bytes,
                expected(slot.residual_output));
    std::ranges::copy(normed.quantized, expected(slot.quantized));
    std::ranges::copy(normed.scales, expected(slot.scales));
  }
  if (call.overwritten) {
    std::memcpy(expected(slot.saved), expected(slot.output), slot.saved.bytes);
    for (const Span span : {slot.input, slot.output})
      std::memset(expected(span), kScribble, span.bytes);
  }
}

Outcome Batch::Invoke(const Call& call, const Slot& slot, uintptr_t stream) const {
  allfold_comm* comm = comm_.get();
  const uint8_t* input = Data(slot.input);
  // An ignored buffer is NULL, or in a call in place some other address.
  uint8_t* output = HasOutput(call, rank_) || call.in_place ? Data(slot.output) : nullptr;
  const auto op = static_cast<allfold_op>(call.op);
  const uint64_t rows = call.count / call.columns;
  switch (call.collective) {
    case ALLFOLD_COLLECTIVE_ALL_REDUCE:
      return allfold_comm_all_reduce(comm, input, call.count, call.dtype(), op, stream, output);
    case ALLFOLD_COLLECTIVE_ALL_GATHER:
      return allfold_comm_all_gather(comm, input, call.count, call.dtype(), stream, output);
    case ALLFOLD_COLLECTIVE_REDUCE_SCATTER:
      return allfold_comm_reduce_scatter(comm, input, call.count, call.dtype(), op, stream, output);
    case ALLFOLD_COLLECTIVE_BROADCAST:
      if (rank_ != call.root && !call.in_place) input = nullptr;
      return allfold_comm_broadcast(comm, input, call.count, call.dtype(), call.root, stream,
                                    output);
    case ALLFOLD_COLLECTIVE_ALLTOALL_TRANSPOSE:
      return allfold_comm_alltoall_transpose(comm, input, rows, call.columns, call.dtype(), stream,
                                             output);
    case ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM:
      if (call.norm != 0) return InvokeNorm(call, slot, stream);
      return allfold_comm_all_reduce_rms_norm(comm, input, Data(slot.residual), Data(slot.weight),
                                              rows, call.columns, call.dtype(), call.epsilon,
                                              stream, output, Data(slot.residual_output));
    case ALLFOLD_COLLECTIVE_REDUCE:
      return allfold_comm_reduce(comm, input, call.count, call.dtype(), op, call.root, stream,
                                 output);
    case ALLFOLD_COLLECTIVE_GATHER:
      return allfold_comm_gather(comm, input, call.count, call.dtype(), call.root, stream, output);
    case ALLFOLD_COLLECTIVE_SCATTER:
      if (rank_ != call.root && !call.in_place) input = nullptr;
      return allfold_comm_scatter(comm, input, call.count, call.dtype(), call.root, stream, output);
    case ALLFOLD_COLLECTIVE_ALLTOALL:
      return allfold_comm_alltoall(comm, input, call.count, call.dtype(), stream, output);
    case ALLFOLD_COLLECTIVE_ALL_GATHERV:
      return allfold_comm_all_gatherv(comm, input, CountsOf(MailOf(call, slot).receives).data(),
                                      call.dtype(), stream, output);
    case ALLFOLD_COLLECTIVE_ALLTOALLV: {
      const Mail mail = MailOf(call, slot);
      return allfold_comm_alltoallv(comm, input, CountsOf(mail.sends).data(),
                                    CountsOf(mail.receives).data(), call.dtype(), stream, output);
    }
    case ALLFOLD_COLLECTIVE_SEND_RECEIVE:
      return MailOf(call, slot).Exchange(comm, call.form, stream);
    case ALLFOLD_COLLECTIVE_BARRIER:
      break;
  }
  return allfold_comm_barrier(comm, stream);
}

Outcome Batch::InvokeNorm(const Call& call, const Slot& slot, uintptr_t stream) const {
  const auto options = reference::NormOptions::Numbered(call.norm);
  const bool quantizes = options.quantization != reference::Quantization::kNone;
  const allfold_norm norm = {
      .size = sizeof(norm),
      .weight = Data(slot.weight),
      .weight_dtype = static_cast<allfold_dtype>(WeightType(call)),
      .weight_offset = options.weight_offset,
      .epsilon = call.epsilon,
      .quantization = static_cast<allfold_quantization>(options.quantization),
      .quantized_output = quantizes ? Data(slot.quantized) : nullptr,
      .scales = quantizes ? reinterpret_cast<float*>(Data(slot.scales)) : nullptr};
  return allfold_comm_all_reduce_norm(
      comm_.get(), Data(slot.input), options.has_residual ? Data(slot.residual) : nullptr, &norm,
      call.count / call.columns, call.columns, call.dtype(), stream, Data(slot.output),
      options.has_residual_output ? Data(slot.residual_output) : nullptr);
}

Mail Batch::MailOf(const Call& call, const Slot& slot) const {
  return {slot.letters, rank_, call.dtype(), Data(slot.input), Data(slot.output)};
}

Outcome Batch::Issue(size_t index, int stream) const {
  return Issue(index, comm_.owner().stream(stream));
}

Outcome Batch::Issue(size_t index, const Stream& queue) const {
  const Call& call = calls_[index];
  const Slot& slot = slots_[index];
  if (call.late_inputs) {
    queue.Fill(Data(slot.whole), kScribble, slot.whole.bytes);
    queue.CopyLate(Data(slot.whole), Mirror(slot.whole), slot.whole.bytes);
  }
  Outcome outcome = Invoke(call, slot, queue.handle());
  if (!outcome.ok()) Doing(Text("the error of ", Describe(index)));
  if (call.overwritten) {
    if (!call.in_place) queue.Fill(Data(slot.input), kScribble, slot.input.bytes);
    queue.Copy(Data(slot.saved), Data(slot.output), slot.saved.bytes);
    for (const Span span : {slot.output, slot.input}) queue.Fill(Data(span), kScribble, span.bytes);
  }
  return outcome;
}

Outcome Batch::Issue() const {
  Outcome outcome;
  for (size_t i = 0; i < size() && outcome.ok(); ++i) outcome = Issue(i);
  return outcome;
}

void Batch::Download() const { comm_.owner().stream().Copy(Mirror({}), Data({}), range_.bytes); }

Outcome Batch::Finish(Where where) {
  Download();
  Outcome outcome = comm_.Wait();
  if (outcome.ok()) {
    Compare(where);
    return outcome;
  }
  // The first output that is wrong tells which call failed.
  comm_.owner().stream().Drain();
  const auto wrong = std::ranges::find_if(slots_, [this](const Slot& slot) {
    return std::memcmp(Mirror(slot.whole), &expected_[slot.whole.offset], slot.whole.bytes) != 0;
  });
  if (wrong != slots_.end()) Doing(Text("the failure of ", Describe(wrong - slots_.begin())));
  return outcome;
}

void Batch::Verify(Where where) {
  Download();
  comm_.owner().stream().Drain();
  Compare(where);
}

void Batch::Compare(Where where) const {
  if (std::memcmp(Mirror({}), expected_.data(), range_.bytes) == 0) return;
  for (size_t i = 0; i < size(); ++i) {
    const Slot& slot = slots_[i];
    const auto compare = [&](const std::string& name, Span span, Type type) {
      const std::string difference =
          Difference(Mirror(span), &expected_[span.offset], span.bytes / SizeOf(type), type);
      if (!difference.empty()) Fail(Text(Describe(i), ": in ", name, ", ", difference), where);
    };
    compare("the saved output", slot.saved, calls_[i].type);
    compare("the residual output", slot.residual_output, calls_[i].type);
    compare("the output", slot.output, calls_[i].type);
    compare("the scales", slot.scales, Type::kFloat32);
    compare("the quantized output", slot.quantized, Type::kFloat8E4M3);
    compare("the input", slot.input, calls_[i].type);
    compare(Text("the bytes around the output at ", slot.output.offset - slot.whole.offset),
            slot.whole, Type::kUint8);
  }
}

void Batch::VerifyNotANumber(Where where) {
  Download();
  comm_.owner().stream().Drain();
  for (size_t i = 0; i < size(); ++i) {
    const Slot& slot = slots_[i];
    const bool per_row = reference::NormOptions::Numbered(calls_[i].norm).quantization ==
                         reference::Quantization::kPerRow;
    for (const auto& [span, type] : {std::pair(slot.output, calls_[i].type),
                                     {slot.residual_output, calls_[i].type},
                                     {slot.quantized, Type::kFloat8E4M3},
                                     {per_row ? slot.scales : Span{}, Type::kFloat32}}) {
      for (size_t j = 0; j < span.bytes / SizeOf(type); ++j) {
        const double value = reference::Load(type, Mirror(span), j);
        if (std::isnan(value)) continue;
        Fail(Text(Describe(i), ": element ", j, " of a failed call is ", value, ", not NaN"),
             where);
      }
    }
  }
}

Outcome Batch::Try(Where where) {
  Load();
  Outcome outcome = Issue();
  return outcome.ok() ? Finish(where) : outcome;
}

std::shared_ptr<Graph> Batch::Capture(CaptureMode mode) const {
  Doing(Text("capturing in mode ", static_cast<int>(mode), " from ", Describe(0)));
  return comm_.owner().Capture([this] { Must(Issue()); }, mode);
}

void Batch::Replay(const Graph& graph, Where where) {
  Load();
  graph.Launch();
  Must(Finish(where), where);
}

std::string Batch::Describe(size_t index) const {
  const Call& call = calls_[index];
  const Slot& slot = slots_[index];
  return Text("call ", index, ", ", kCollectiveNames.at(call.collective), " by ",
              allfold_backend_get_name(slot.route.backend), " ",
              allfold_algorithm_get_name(slot.route.algorithm), " as ", rank_, "/", world_size_,
              ", ", NameOf(call.type), " ", NameOf(call.op), " count=", call.count,
              " columns=", call.columns, " norm=", call.norm, " root=", call.root,
              " shares=", call.shares, " form=", static_cast<int>(call.form),
              " flavour=", static_cast<int>(call.flavour), " offsets=", slot.input.offset % 16, ",",
              slot.output.offset % 16, call.in_place ? " in_place" : "",
              call.overwritten ? " overwritten" : "", call.late_inputs ? " late_inputs" : "");
}

void RunCalls(Comm& comm, const Calls& calls, size_t slow_limit, Where where) {
  // An odd step does not fall in with loops over flags.
  const size_t step = comm.owner().is_slow() ? (calls.size() / slow_limit) | 1 : 1;
  // A thread that fills its launch queue may hold a lock that a peer needs in order to launch.
  constexpr size_t kMaxCalls = 64;
  constexpr size_t kMaxBytes = size_t{4} << 20;
  Calls some;
  size_t bytes = 0;
  for (size_t i = 0; i < calls.size(); i += step) {
    some.push_back(calls[i]);
    bytes += calls[i].count * SizeOf(calls[i].type) * (comm.size() + 3);
    if (some.size() == kMaxCalls || bytes > kMaxBytes || i + step >= calls.size()) {
      Batch(comm, std::exchange(some, {})).Run(where);
      bytes = 0;
    }
  }
}

Call RandomCall(Random& random, allfold_collective collective, int world_size, uint64_t max_bytes) {
  constexpr std::array kModelTypes = {Type::kFloat16, Type::kBfloat16, Type::kFloat32};
  Call call{.collective = collective, .period = 61};
  if (collective == ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM || random.OneIn(2)) {
    call.type = kModelTypes.at(random.Below(kModelTypes.size()));
  } else {
    call.type = random.OneOf(reference::Types());
    call.op = random.OneOf(OpsOf(call.type));
  }
  call.count = random.Below((max_bytes >> random.Below(12)) + 1) / SizeOf(call.type);
  if (random.OneIn(2)) call.count = RoundUp(call.count, 16);
  if (collective == ALLFOLD_COLLECTIVE_ALLTOALL_TRANSPOSE) {
    call.columns = 1 + random.Below(100);
    call.count = RoundUp(call.count, call.columns * world_size);
  } else if (collective == ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM) {
    call.columns = std::clamp<uint64_t>(call.count >> random.Below(4), 1, 32768);
    call.count = RoundUp(call.count, call.columns);
    call.norm = random.Below(reference::kNormForms);
  }
  if (HasLetters(call)) {
    call.shares = random.Below(1000);
    call.form = static_cast<Form>(random.Below(kFormCount));
  }
  call.root = static_cast<int>(random.Below(world_size));
  call.flavour = random.OneIn(4) ? Flavour::kSpecial : Flavour::kOrdinary;
  call.in_place = random.OneIn(2);
  call.misaligned = random.OneIn(3);
  return call;
}

}  // namespace allfold::multirank
