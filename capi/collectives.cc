// The collectives, their routes and their counters.
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <string>

#include "capi/boundary.h"
#include "core/call/arguments.h"

using allfold::Collective;
using allfold::Communicator;
using allfold::Shape;
using allfold::capi::Guard;
using allfold::capi::NotNull;
using allfold::capi::ToEnum;
using allfold::capi::Typed;
using allfold::capi::Unwrap;

namespace {

static_assert(static_cast<int>(Collective::kSendReceive) == ALLFOLD_COLLECTIVE_SEND_RECEIVE);
static_assert(allfold::FindDType(ALLFOLD_DTYPE_UINT16)->dtype == allfold::DType::kUint16);
static_assert(static_cast<int>(allfold::ReduceOp::kXor) == ALLFOLD_OP_BXOR);
static_assert(allfold::kQuantizationCount == ALLFOLD_QUANTIZATION_FP8_PER_ROW + 1);
static_assert(allfold::kBackendKindCount == ALLFOLD_BACKEND_UCX + 1);
static_assert(allfold::kAlgorithmCount == ALLFOLD_ALGORITHM_TWO_LEVEL + 1);

allfold::ReduceOp ToOp(allfold_op op) {
  if (allfold::FindReduceOp(op) == allfold::kReduceOps.size()) allfold::capi::RefuseValue("op", op);
  return static_cast<allfold::ReduceOp>(op);
}

// A collective on vectors. Those that lack an operator or a root pass 0 for it.
allfold_error* Run(allfold_comm* comm, Collective collective, const void* input, uint64_t count,
                   allfold_dtype dtype, allfold_op op, int32_t root, uintptr_t stream,
                   void* output) {
  return Guard([&] {
    Unwrap(comm).Run(
        {.shape =
             Typed({.collective = collective, .op = ToOp(op), .root = root, .count = count}, dtype),
         .input = input,
         .output = output,
         .stream = stream});
  });
}

Shape NormShape(const Communicator& communicator, uint64_t rows, uint64_t hidden_size,
                allfold_dtype dtype) {
  return Typed(
      MatrixShape(Collective::kAllReduceRmsNorm, {}, rows, hidden_size, communicator.world_size()),
      dtype);
}

// The caller's struct may be of an earlier release or a later one. A field that one side lacks is
// zero. So the struct must never have padding, which a caller need not zero, or outgrow kMostBytes.
allfold_norm ReadNorm(const allfold_norm& given) {
  constexpr size_t kLeastBytes = offsetof(allfold_norm, scales) + sizeof(float*);
  constexpr size_t kMostBytes = 256;
  static_assert(sizeof(allfold_norm) == 4 * sizeof(void*) + 4 * sizeof(float));
  if (given.size < kLeastBytes || given.size > kMostBytes) {
    throw allfold::Error(
        allfold::ErrorCode::kInvalidArgument,
        "norm->size is " + std::to_string(given.size) + "; it must be sizeof(allfold_norm)");
  }
  const size_t known = std::min(given.size, sizeof(allfold_norm));
  const auto* const bytes = reinterpret_cast<const char*>(&given);
  if (std::any_of(bytes + known, bytes + given.size, [](char byte) { return byte != 0; })) {
    throw allfold::Error(allfold::ErrorCode::kUnsupported,
                         "norm sets a field that only a later release of allfold has");
  }
  allfold_norm norm{};
  std::memcpy(&norm, bytes, known);
  return norm;
}

allfold::NormForm FormOf(const allfold_norm& norm, const void* residual, const Shape& shape) {
  Shape weight;
  if (!SetType(norm.weight_dtype, weight)) {
    allfold::capi::RefuseValue("weight_dtype", norm.weight_dtype);
  }
  // Without rows, a residual may be NULL because it is empty.
  return {.adds_residual = residual != nullptr || shape.count == 0,
          .wide_weight = allfold::IsWideWeight(weight.dtype, shape.dtype),
          .offsets_weight = norm.weight_offset != 0,
          .quantization = ToEnum<allfold::Quantization>("quantization", norm.quantization,
                                                        allfold::kQuantizationCount)};
}

}  // namespace

allfold_error* allfold_comm_all_reduce(allfold_comm* comm, const void* input, uint64_t count,
                                       allfold_dtype dtype, allfold_op op, uintptr_t stream,
                                       void* output) {
  return Run(comm, Collective::kAllReduce, input, count, dtype, op, 0, stream, output);
}

allfold_error* allfold_comm_all_gather(allfold_comm* comm, const void* input, uint64_t count,
                                       allfold_dtype dtype, uintptr_t stream, void* output) {
  return Run(comm, Collective::kAllGather, input, count, dtype, {}, 0, stream, output);
}

allfold_error* allfold_comm_reduce_scatter(allfold_comm* comm, const void* input, uint64_t count,
                                           allfold_dtype dtype, allfold_op op, uintptr_t stream,
                                           void* output) {
  return Run(comm, Collective::kReduceScatter, input, count, dtype, op, 0, stream, output);
}

allfold_error* allfold_comm_broadcast(allfold_comm* comm, const void* input, uint64_t count,
                                      allfold_dtype dtype, int32_t root, uintptr_t stream,
                                      void* output) {
  return Run(comm, Collective::kBroadcast, input, count, dtype, {}, root, stream, output);
}

allfold_error* allfold_comm_reduce(allfold_comm* comm, const void* input, uint64_t count,
                                   allfold_dtype dtype, allfold_op op, int32_t root,
                                   uintptr_t stream, void* output) {
  return Run(comm, Collective::kReduce, input, count, dtype, op, root, stream, output);
}

allfold_error* allfold_comm_gather(allfold_comm* comm, const void* input, uint64_t count,
                                   allfold_dtype dtype, int32_t root, uintptr_t stream,
                                   void* output) {
  return Run(comm, Collective::kGather, input, count, dtype, {}, root, stream, output);
}

allfold_error* allfold_comm_scatter(allfold_comm* comm, const void* input, uint64_t count,
                                    allfold_dtype dtype, int32_t root, uintptr_t stream,
                                    void* output) {
  return Run(comm, Collective::kScatter, input, count, dtype, {}, root, stream, output);
}

allfold_error* allfold_comm_alltoall(allfold_comm* comm, const void* input, uint64_t count,
                                     allfold_dtype dtype, uintptr_t stream, void* output) {
  return Run(comm, Collective::kAllToAll, input, count, dtype, {}, 0, stream, output);
}

allfold_error* allfold_comm_all_gatherv(allfold_comm* comm, const void* input,
                                        const uint64_t* counts, allfold_dtype dtype,
                                        uintptr_t stream, void* output) {
  return Guard([&] {
    Unwrap(comm).Run({.shape = Typed({Collective::kAllGatherV}, dtype),
                      .input = input,
                      .output = output,
                      .stream = stream},
                     nullptr, NotNull(counts, "counts"));
  });
}

allfold_error* allfold_comm_alltoallv(allfold_comm* comm, const void* input,
                                      const uint64_t* input_counts, const uint64_t* output_counts,
                                      allfold_dtype dtype, uintptr_t stream, void* output) {
  return Guard([&] {
    Unwrap(comm).Run({.shape = Typed({Collective::kAllToAllV}, dtype),
                      .input = input,
                      .output = output,
                      .stream = stream},
                     NotNull(input_counts, "input_counts"),
                     NotNull(output_counts, "output_counts"));
  });
}

allfold_error* allfold_comm_barrier(allfold_comm* comm, uintptr_t stream) {
  return Guard([&] { Unwrap(comm).Run({.shape = {}, .stream = stream}); });
}

allfold_error* allfold_comm_all_reduce_rms_norm(allfold_comm* comm, const void* input,
                                                const void* residual, const void* weight,
                                                uint64_t rows, uint64_t hidden_size,
                                                allfold_dtype dtype, float epsilon,
                                                uintptr_t stream, void* output,
                                                void* residual_output) {
  return Guard([&] {
    Communicator& communicator = Unwrap(comm);
    const Shape shape = NormShape(communicator, rows, hidden_size, dtype);
    if (shape.count != 0) NotNull(residual_output, "residual_output");
    communicator.Run({.shape = shape,
                      .input = input,
                      .output = output,
                      .norm = {.residual = residual,
                               .weight = weight,
                               .residual_output = residual_output,
                               .epsilon = epsilon},
                      .stream = stream});
  });
}

allfold_error* allfold_comm_all_reduce_norm(allfold_comm* comm, const void* input,
                                            const void* residual, const allfold_norm* norm,
                                            uint64_t rows, uint64_t hidden_size,
                                            allfold_dtype dtype, uintptr_t stream, void* output,
                                            void* residual_output) {
  return Guard([&] {
    Communicator& communicator = Unwrap(comm);
    Shape shape = NormShape(communicator, rows, hidden_size, dtype);
    const allfold_norm known = ReadNorm(*NotNull(norm, "norm"));
    shape.norm = FormOf(known, residual, shape);
    communicator.Run(
        {.shape = shape,
         .input = input,
         .output = output,
         .norm = {.residual = residual,
                  .weight = known.weight,
                  .residual_output = residual_output,
                  .epsilon = known.epsilon,
                  .weight_offset = shape.norm.offsets_weight ? known.weight_offset : -0.0F,
                  .quantized_output = known.quantized_output,
                  .scales = known.scales},
         .stream = stream});
  });
}

allfold_error* allfold_comm_alltoall_transpose(allfold_comm* comm, const void* input, uint64_t rows,
                                               uint64_t columns, allfold_dtype dtype,
                                               uintptr_t stream, void* output) {
  return Guard([&] {
    Communicator& communicator = Unwrap(comm);
    communicator.Run({.shape = Typed(MatrixShape(Collective::kAllToAllTranspose, {}, rows, columns,
                                                 communicator.world_size()),
                                     dtype),
                      .input = input,
                      .output = output,
                      .stream = stream});
  });
}

allfold_error* allfold_comm_get_route(const allfold_comm* comm, allfold_collective collective,
                                      uint64_t count, allfold_dtype dtype, allfold_route* route) {
  return Guard([&] {
    Shape shape =
        Typed({ToEnum<Collective>("collective", collective, allfold::kCollectives.size())}, dtype);
    if (shape.traits().input != allfold::Length::kNone) shape.count = count;
    const allfold::Route chosen = Unwrap(comm).GetRoute(shape);
    *NotNull(route, "route") = {static_cast<allfold_backend>(chosen.backend),
                                static_cast<allfold_algorithm>(chosen.algorithm), chosen.reason};
  });
}

allfold_error* allfold_comm_get_counters(const allfold_comm* comm, allfold_backend backend,
                                         allfold_algorithm algorithm, uint64_t* calls,
                                         uint64_t* bytes) {
  return Guard([&] {
    const Communicator::Counter& traffic = Unwrap(comm).GetCounter(
        ToEnum<allfold::BackendKind>("backend", backend, allfold::kBackendKindCount),
        ToEnum<allfold::Algorithm>("algorithm", algorithm, allfold::kAlgorithmCount));
    NotNull(calls, "calls");
    NotNull(bytes, "bytes");
    *calls = traffic.calls;
    *bytes = traffic.bytes;
  });
}

allfold_error* allfold_comm_get_direct_calls(const allfold_comm* comm, uint64_t* calls) {
  return Guard([&] { *NotNull(calls, "calls") = Unwrap(comm).DirectCalls(); });
}

allfold_error* allfold_comm_get_wait_time(const allfold_comm* comm, int32_t peer,
                                          uint64_t* nanoseconds) {
  return Guard([&] { *NotNull(nanoseconds, "nanoseconds") = Unwrap(comm).WaitTime(peer).count(); });
}
