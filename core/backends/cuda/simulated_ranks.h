// Ranks on the simulator, for tests: it makes their inputs, runs their calls, and holds the outputs
// against the scalar reference.
#ifndef ALLFOLD_CORE_BACKENDS_CUDA_SIMULATED_RANKS_H_
#define ALLFOLD_CORE_BACKENDS_CUDA_SIMULATED_RANKS_H_

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <thread>
#include <utility>
#include <vector>

#include "core/backends/cuda/launches.h"
#include "kernels/cuda/simulator/simulator.h"
#include "tests/support/reference.h"

namespace allfold::cuda {

using reference::Bytes;
using reference::Flavour;

inline constexpr uint8_t kPoison = 0xa5;
inline constexpr size_t kMargin = 32;

// Data at a chosen misalignment, between poisoned margins.
class Buffer {
 public:
  Buffer(size_t size, size_t offset)
      : memory_(size + offset + 2 * kMargin, kPoison), start_(kMargin + offset), size_(size) {}
  Buffer(const Bytes& data, size_t offset) : Buffer(data.size(), offset) {
    std::ranges::copy(data, this->data());
  }

  uint8_t* data() { return memory_.data() + start_; }
  Bytes contents() { return {data(), data() + size_}; }
  bool MarginsIntact() {
    const auto poisoned = [](uint8_t byte) { return byte == kPoison; };
    return std::all_of(memory_.data(), data(), poisoned) &&
           std::all_of(data() + size_, memory_.data() + memory_.size(), poisoned);
  }

 private:
  Bytes memory_;
  size_t start_;
  size_t size_;
};

// One rank's side of a call, and what it must give.
struct Step {
  Call call;
  Algorithm algorithm = Algorithm::kOneShot;
  bool registered = false;
  uint64_t stale = 0;  // Bit 0 if its input has left the table since, and bit 1 for its output.
  Buffer* output = nullptr;
  Bytes expected;
  struct Further {
    Buffer* buffer;
    reference::Type type;
    Bytes expected;
  };
  std::vector<Further> further;  // The norm's other outputs.
};

struct Options {
  Algorithm algorithm = Algorithm::kOneShot;
  Flavour flavour = Flavour::kOrdinary;
  bool in_place = false;
  uint32_t misaligned = 0;  // A bit for each rank.
  uint32_t registered = 0;  // Likewise.
  uint64_t form = 0;        // Of the norm.
};

inline Bytes Slice(const Bytes& bytes, size_t start, size_t size) {
  return {bytes.data() + start, bytes.data() + start + size};
}

inline Bytes Expected(const Shape& shape, const std::vector<Bytes>& inputs, const Bytes& reduced,
                      size_t rank) {
  const size_t part = inputs[0].size() / inputs.size();
  const size_t row = shape.columns * SizeOf(shape.dtype);
  Bytes result;
  const auto append = [&](const Bytes& more) { std::ranges::copy(more, back_inserter(result)); };
  const bool rooted =
      shape.collective == Collective::kReduce || shape.collective == Collective::kGather;
  if (rooted && static_cast<int>(rank) != shape.root) return result;
  switch (shape.collective) {
    case Collective::kReduceScatter:
      return Slice(reduced, rank * part, part);
    case Collective::kBroadcast:
      return inputs[shape.root];
    case Collective::kScatter:
      return Slice(inputs[shape.root], rank * part, part);
    case Collective::kAllToAll:
      for (const Bytes& input : inputs) append(Slice(input, rank * part, part));
      return result;
    case Collective::kGather:
    case Collective::kAllGather:
      std::ranges::for_each(inputs, append);
      return result;
    case Collective::kAllToAllTranspose:
      for (size_t at = rank * part; at < (rank + 1) * part; at += row) {
        for (const Bytes& input : inputs) append(Slice(input, at, row));
      }
      return result;
    case Collective::kAllReduce:
    case Collective::kAllReduceRmsNorm:
    case Collective::kBarrier:
    case Collective::kReduce:
    case Collective::kAllGatherV:
    case Collective::kAllToAllV:
    case Collective::kSendReceive:
      break;
  }
  return reduced;
}

// Calls are queued, and then each rank runs its own on a thread, free to get ahead of the others.
class Ranks {
 public:
  explicit Ranks(const gpu::SimulatedGpus::Options& options)
      : gpus(options), steps(options.world), seed_(options.seed) {}

  void Add(const Shape& shape, const Options& options) {
    const int world = static_cast<int>(steps.size());
    const auto type = static_cast<reference::Type>(shape.dtype);
    const size_t size = SizeOf(shape.dtype);
    const auto inputs = reference::GenerateAll(type, InputBytes(shape, world) / size,
                                               options.flavour, ++seed_, world);
    const Bytes reduced = reference::Reduce(inputs, type, static_cast<reference::Op>(shape.op));
    for (int rank = 0; rank < world; ++rank) {
      const size_t offset = (options.misaligned >> rank & 1) * size;
      Step& step = steps[rank].emplace_back();
      step.algorithm = options.algorithm;
      step.registered = (options.registered >> rank & 1) != 0;
      step.expected = Expected(shape, inputs, reduced, rank);
      Buffer& input = buffers_.emplace_back(inputs[rank], offset);
      step.output =
          options.in_place ? &input : &buffers_.emplace_back(step.expected.size(), offset);
      step.call = {.shape = shape, .input = input.data(), .output = step.output->data()};
      if (shape.collective == Collective::kAllReduceRmsNorm)
        AddNorm(step, input, options, offset != 0);
    }
  }

  void Run() {
    std::vector<std::jthread> threads;
    threads.reserve(steps.size());
    for (int rank = 0; rank < static_cast<int>(steps.size()); ++rank) {
      threads.emplace_back([this, rank] {
        for (const Step& step : steps[rank]) {
          gpu::Args args = gpus.ArgsOf(rank);
          // As on separate GPUs, where every two-shot norm is fused.
          if (step.call.norm.weight != nullptr && !step.registered) {
            args.layout.push_only_bytes = UINT64_MAX;
          }
          if (step.registered) {
            args.input_region = gpus.Register(rank, 0, step.call.input);
            args.output_region = gpus.Register(rank, 1, step.call.output);
            args.input_region.key += step.stale & 1;
            args.output_region.key += step.stale >> 1;
          }
          ForEachLaunch(
              step.call, step.algorithm, args,
              [&](const gpu::Plan&) { return (without_clusters >> rank & 1) == 0; },
              [&](const gpu::Plan& plan, const gpu::Args& ready) {
                if (rank == 0) launched.push_back(plan);
                gpus.Run(plan, ready);
              });
        }
      });
    }
  }

  void RunAndCheck() {
    Run();
    for (size_t rank = 0; rank < steps.size(); ++rank) {
      ASSERT_EQ(gpus.StatusOf(rank).fault, 0U);
      for (size_t i = 0; i < steps[rank].size(); ++i) {
        const Step& step = steps[rank][i];
        const Shape& shape = step.call.shape;
        SCOPED_TRACE(testing::Message()
                     << "rank " << rank << " of " << steps.size() << ", call " << i
                     << ", collective " << int(shape.collective) << ", algorithm "
                     << int(step.algorithm) << ", type " << int(shape.dtype) << ", op "
                     << int(shape.op) << ", count " << shape.count);
        ASSERT_TRUE(step.output->contents() == step.expected);
        ASSERT_TRUE(step.output->MarginsIntact());
        for (const auto& [buffer, type, expected] : step.further) {
          ASSERT_EQ(reference::Difference(buffer->data(), expected.data(),
                                          expected.size() / reference::SizeOf(type), type),
                    "")
              << NameOf(type);
          ASSERT_TRUE(buffer->MarginsIntact());
        }
      }
      ASSERT_TRUE(gpus.MailboxesEmpty(rank));
      steps[rank].clear();
    }
  }

  // Whether every float32 output of `rank` is all NaN.
  bool AllPoisoned(int rank) {
    return std::ranges::all_of(steps[rank], [](const Step& step) {
      const auto poisoned = [](const Step::Further& output) {
        for (size_t i = 0; i < output.expected.size() / reference::SizeOf(output.type); ++i) {
          if (!std::isnan(reference::Load(output.type, output.buffer->data(), i))) return false;
        }
        return output.buffer->MarginsIntact();
      };
      return poisoned({step.output, reference::Type::kFloat32, step.expected}) &&
             std::ranges::all_of(step.further, poisoned);
    });
  }

  gpu::SimulatedGpus gpus;
  std::vector<std::vector<Step>> steps;
  unsigned without_clusters = 0;    // A bit for each rank.
  std::vector<gpu::Plan> launched;  // By rank 0.

 private:
  void AddNorm(Step& step, Buffer& input, const Options& options, bool misaligned) {
    using reference::Type;
    Call& call = step.call;
    const auto form = reference::NormOptions::Numbered(options.form);
    const auto type = static_cast<Type>(call.shape.dtype);
    const Type weight_type = form.float32_weight ? Type::kFloat32 : type;
    const Bytes residual = reference::Generate(type, call.shape.count, options.flavour, ++seed_);
    const Bytes weight =
        reference::Generate(weight_type, call.shape.columns, Flavour::kOrdinary, ++seed_);
    const auto place = [&](const auto& contents, Type of) -> Buffer& {
      return buffers_.emplace_back(contents, misaligned ? reference::SizeOf(of) : 0);
    };
    const auto expect = [&](Buffer& buffer, Type of, const Bytes& contents) {
      step.further.push_back({&buffer, of, contents});
      return buffer.data();
    };
    call.shape.norm = {form.has_residual, weight_type != type, form.weight_offset != 0,
                       static_cast<Quantization>(form.quantization)};
    call.norm = {.weight = place(weight, weight_type).data(), .epsilon = 1e-5F};
    if (form.weight_offset != 0) call.norm.weight_offset = form.weight_offset;
    const auto normed =
        reference::AddRmsNorm(step.expected, residual, weight, type, call.norm.epsilon, form);
    step.expected = normed.output;
    const bool over_input = !options.in_place && options.form % 7 == 3;
    Buffer& hidden = place(residual, type);
    if (form.has_residual) call.norm.residual = hidden.data();
    if (form.has_residual_output)
      call.norm.residual_output = expect(over_input ? input : hidden, type, normed.residual);
    if (form.quantization == reference::Quantization::kNone) return;
    call.norm.quantized_output = expect(place(normed.quantized.size(), Type::kFloat8E4M3),
                                        Type::kFloat8E4M3, normed.quantized);
    call.norm.scales = reinterpret_cast<float*>(
        form.quantization == reference::Quantization::kStatic
            ? place(normed.scales, Type::kFloat32).data()
            : expect(place(normed.scales.size(), Type::kFloat32), Type::kFloat32, normed.scales));
  }

  uint64_t seed_;
  std::deque<Buffer> buffers_;
};

}  // namespace allfold::cuda

#endif  // ALLFOLD_CORE_BACKENDS_CUDA_SIMULATED_RANKS_H_
