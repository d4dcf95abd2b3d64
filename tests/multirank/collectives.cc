// The results of the collectives other than the all-reduce, and the refusal of wrong arguments.
#include <array>
#include <cmath>

#include "tests/support/batch.h"

namespace allfold::multirank {
namespace {

constexpr allfold_collective kNorm = ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM;
constexpr allfold_collective kTranspose = ALLFOLD_COLLECTIVE_ALLTOALL_TRANSPOSE;

SCENARIO(Collectives, GatherScatterAndBroadcast, .cpu = "t1 t2 t3 t8 p4",
         .cuda = "t1 t2 t3 t4 t8 p2 p4", .nccl = "p2 p4") {
  Calls calls;
  Random random(1);
  for (const allfold_collective collective :
       {ALLFOLD_COLLECTIVE_ALL_GATHER, ALLFOLD_COLLECTIVE_REDUCE_SCATTER,
        ALLFOLD_COLLECTIVE_BROADCAST, ALLFOLD_COLLECTIVE_REDUCE, ALLFOLD_COLLECTIVE_GATHER,
        ALLFOLD_COLLECTIVE_SCATTER, ALLFOLD_COLLECTIVE_ALLTOALL}) {
    for (const uint64_t count : {0, 1, 7, 64, 1001, 4096}) {
      for (const Type type : reference::Types()) {
        Call call = RandomCall(random, collective, rank.size(), 0);
        call.type = type;
        call.op = random.OneOf(OpsOf(type));
        call.count = count;
        call.flavour = count == 64 ? Flavour::kAllOnes : Flavour::kSpecial;
        calls.push_back(call);
      }
    }
  }
  rank.ForEachMode([&](Comm& comm) { RunCalls(comm, calls, 45); });
}

SCENARIO(Collectives, CountsByRankAndMessages, .cpu = "t1 t2 t3 t8 p4",
         .cuda = "t1 t2 t3 t4 t8 p2 p4", .nccl = "p2 p4") {
  Calls calls;
  Random random(2);
  for (const allfold_collective collective :
       {ALLFOLD_COLLECTIVE_ALL_GATHERV, ALLFOLD_COLLECTIVE_ALLTOALLV,
        ALLFOLD_COLLECTIVE_SEND_RECEIVE}) {
    for (const uint64_t count : {0, 1, 64, 1001, 9000}) {
      for (const Type type : reference::Types()) {
        Call call = RandomCall(random, collective, rank.size(), 0);
        call.type = type;
        call.count = count;
        call.flavour = count == 64 ? Flavour::kAllOnes : Flavour::kSpecial;
        calls.push_back(call);
      }
    }
  }
  rank.ForEachMode([&](Comm& comm) { RunCalls(comm, calls, 18); });
}

SCENARIO(Collectives, Transpose, .cpu = "t1 t2 t3 t8 p4", .cuda = "t1 t2 t3 t4 t8 p2 p4",
         .nccl = "p2 p4") {
  Calls calls;
  for (const Type type : {Type::kUint8, Type::kBfloat16, Type::kFloat32, Type::kFloat64}) {
    for (const uint64_t columns : {1, 3, 8, 33, 512}) {
      for (const uint64_t rows_each : {0, 1, 2, 9}) {
        calls.push_back({.collective = kTranspose,
                         .type = type,
                         .count = rows_each * rank.size() * columns,
                         .columns = columns,
                         .flavour = Flavour::kSpecial,
                         .misaligned = calls.size() % 3 == 0});
      }
    }
  }
  rank.ForEachMode([&](Comm& comm) { RunCalls(comm, calls, 9); });
}

SCENARIO(Collectives, LargeEagerAndCaptured, .cpu = "t3", .cuda = "t2 t3 t8 p2", .nccl = "p2") {
  // With every rank's part, each is above the workspace's size.
  const uint64_t part = (600'000 / rank.size()) | 1;
  const uint64_t whole = part * rank.size();
  rank.ForEachMode([&](Comm& comm) {
    Batch batch(
        comm,
        {{.collective = ALLFOLD_COLLECTIVE_ALL_GATHER, .count = part, .in_place = true},
         {.collective = ALLFOLD_COLLECTIVE_REDUCE_SCATTER, .count = part, .in_place = true},
         {.collective = ALLFOLD_COLLECTIVE_BARRIER, .count = 0},
         {.collective = ALLFOLD_COLLECTIVE_BROADCAST,
          .count = whole,
          .root = 1,
          .misaligned = true},
         {.collective = ALLFOLD_COLLECTIVE_BROADCAST, .count = whole + 5, .in_place = true},
         {.collective = ALLFOLD_COLLECTIVE_REDUCE, .count = whole, .root = 1, .in_place = true},
         {.collective = ALLFOLD_COLLECTIVE_GATHER, .count = part, .root = 1, .in_place = true},
         {.collective = ALLFOLD_COLLECTIVE_SCATTER, .count = part, .in_place = true},
         {.collective = ALLFOLD_COLLECTIVE_ALLTOALL, .count = part, .misaligned = true},
         {.collective = ALLFOLD_COLLECTIVE_ALL_GATHERV, .count = part, .in_place = true},
         {.collective = ALLFOLD_COLLECTIVE_ALLTOALLV, .count = part, .shares = 1},
         {.collective = kTranspose, .count = whole, .columns = part},
         {.collective = kTranspose, .count = uint64_t{72 * 4000} * rank.size(), .columns = 72}});
    batch.Run();
    if (rank.on_gpu()) batch.Replay(*batch.Capture());
  });
}

SCENARIO(Collectives, BarrierWaitsForTheLastRank, .cpu = "t3 p2", .cuda = "t3 p2", .nccl = "p2") {
  rank.ForEachMode([&](Comm& comm) {
    if (rank.is_last()) Sleep(0.02);
    const double arrival = Now();
    Must(allfold_comm_barrier(comm.get(), rank.stream().handle()));
    Must(comm.Wait());
    const double departure = Now();
    Require(departure >= rank.Exchange(arrival).back(), "to leave after the last rank came");
  });
}

SCENARIO(RmsNorm, EveryWidth, .cpu = "t3", .cuda = "t1 t2 t3 t4 t8 p2 p4", .nccl = "p2") {
  Calls calls;
  for (const uint64_t width : {1, 7, 8, 33, 576, 1032, 1440, 4096, 4099, 32767, 32768}) {
    for (const Type type : {Type::kFloat16, Type::kBfloat16, Type::kFloat32}) {
      for (const bool misaligned : {false, true}) {
        const uint64_t rows = width > 4099 ? 1 + calls.size() % 2 : 1 + calls.size() % 5;
        calls.push_back({.collective = kNorm,
                         .type = type,
                         .count = rows * width,
                         .columns = width,
                         .norm = calls.size() % 3 == 0 ? 0 : reference::Mix(calls.size()),
                         .in_place = calls.size() % 4 >= 2,
                         .misaligned = misaligned});
      }
    }
  }
  rank.ForEachAlgorithm([&](Comm& comm) { RunCalls(comm, calls, 12); });
}

// The shapes are split over a cluster, one to a block, and several to a block.
SCENARIO(RmsNorm, EveryForm, .cpu = "t2 p3", .cuda = "t2 t3 t4 t8", .nccl = "p2") {
  constexpr std::array<std::array<uint64_t, 2>, 5> kShapes = {
      {{1, 4096}, {2, 8192}, {12, 1032}, {131, 264}, {40, 7}}};
  Calls calls;
  for (uint64_t form = 1; form <= reference::kNormForms; ++form) {
    const auto [rows, width] = kShapes.at(form % kShapes.size());
    const uint64_t random = reference::Mix(form + rank.size());
    calls.push_back(
        {.collective = kNorm,
         .type = std::array{Type::kFloat16, Type::kBfloat16, Type::kFloat32}[random % 3],
         .count = rows * width,
         .columns = width,
         .norm = form,
         .flavour = width == 7 ? Flavour::kSpecial : Flavour::kOrdinary,
         .in_place = (random & 8) != 0,
         .residual_over_input = (random & 24) == 16,
         .late_inputs = form % 4 == 0});
  }
  rank.ForEachAlgorithm([&](Comm& comm) { RunCalls(comm, calls, 8); });
}

SCENARIO(RmsNorm, BatchesOfADecoder, .cpu = "t2", .cuda = "t2 t4 t8") {
  Calls calls;
  for (const uint64_t rows : {4, 9, 16, 32, 65, 128}) {
    calls.push_back({.collective = kNorm,
                     .count = rows * 4096,
                     .columns = 4096,
                     .norm = rows % 2 == 0 ? rows / 2 : 0,
                     .in_place = rows > 16});
  }
  Comm comm = rank.Join();
  RunCalls(comm, calls);
}

SCENARIO(RmsNorm, ManyRowsAndSpecialValues, .cpu = "t2", .cuda = "t2 t3 t8 p2", .nccl = "p2") {
  const Calls calls = {
      {.collective = kNorm, .count = 0, .columns = 64},
      {.collective = kNorm, .count = 400 * 1440, .columns = 1440, .in_place = true},
      {.collective = kNorm,
       .type = Type::kFloat32,
       .count = 5000 * 3,
       .columns = 3,
       .epsilon = 0,
       .flavour = Flavour::kSpecial},
      {.collective = kNorm,
       .type = Type::kFloat16,
       .count = 300 * 8,
       .columns = 8,
       .flavour = Flavour::kSpecial},
      {.collective = kNorm, .count = 2 * 1032, .columns = 1032, .flavour = Flavour::kAllOnes}};
  rank.ForEachAlgorithm([&](Comm& comm) { RunCalls(comm, calls); });
}

// The norm's blocks outnumber what a GPU holds, and start while the sum's kernel runs. With 2,017
// rows, some workers of that kernel have no data to wait for.
SCENARIO(RmsNorm, ManyBlocksKeepNoPeerFromRunning, .cuda = "t2 t4") {
  const Calls calls = {
      {.collective = kNorm, .count = 2017 * 1024, .columns = 1024, .late_inputs = true},
      {.collective = kNorm, .count = 520 * 1032, .columns = 1032, .norm = 8, .in_place = true},
      {.collective = kNorm, .count = 300 * 4096, .columns = 4096, .norm = 17}};
  for (const char* algorithm : {"two_shot", "chunked"}) {
    Comm comm = rank.Join({{"algorithm", algorithm}});
    RunCalls(comm, calls);
  }
}

// The other scenarios compare with the library's own order of steps. This one shows that those
// steps are an RMSNorm.
SCENARIO(RmsNorm, IsCloseToTheFormula, .cpu = "t2", .cuda = "t2") {
  Comm comm = rank.Join();
  for (const auto& [type, tolerance] :
       {std::pair(Type::kFloat16, 0x1.1p-11), std::pair(Type::kBfloat16, 0x1.1p-8),
        std::pair(Type::kFloat32, 0x1p-20)}) {
    for (const uint64_t width : {1032, 32768}) {
      Batch batch(comm, {{.collective = kNorm,
                          .type = type,
                          .count = 2 * width,
                          .columns = width,
                          .epsilon = 0.25F}});
      batch.Run();
      const Bytes output = batch.Output(0);
      const std::vector<double> exact =
          RmsNormInFloat64(batch.ResidualOutput(0), batch.Weight(0), type, 0.25);
      for (size_t i = 0; i < exact.size(); ++i) {
        const double value = reference::Load(type, output.data(), i);
        if (std::abs(value - exact[i]) <= (tolerance * std::abs(exact[i])) + 0x1p-24) continue;
        Fail(Text(NameOf(type), " element ", i, " is ", value, ", not ", exact[i]));
      }
    }
  }
}

// Only rank 0 errs, so a refusal that counted as a call would put it out of step.
SCENARIO(Arguments, RefusalsLeaveTheCommunicatorUsable, .cpu = "t2", .cuda = "t2 p2") {
  Comm comm = rank.Join();
  allfold_comm* handle = comm.get();
  uint8_t* in = rank.arena().data();
  uint8_t* out = in + (1 << 20);
  const uintptr_t stream = rank.stream().handle();
  constexpr allfold_dtype kFloat = ALLFOLD_DTYPE_FLOAT32;
  constexpr allfold_op kSum = ALLFOLD_OP_SUM;
  const auto refused = [](const Outcome& outcome, Where where = Where::current()) {
    MustFail(outcome, ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, "", where);
  };
  const auto norm = [&](uint64_t width, allfold_dtype dtype, uint8_t* residual_output) {
    return allfold_comm_all_reduce_rms_norm(handle, in, in + (2 << 20), in + (3 << 20), 1, width,
                                            dtype, 1e-5F, stream, out, residual_output);
  };
  if (rank.index() == 0) {
    refused(allfold_comm_all_reduce(nullptr, in, 8, kFloat, kSum, stream, out));
    refused(allfold_comm_all_reduce(handle, nullptr, 8, kFloat, kSum, stream, out));
    refused(allfold_comm_all_reduce(handle, in, 8, kFloat, kSum, stream, nullptr));
    refused(
        allfold_comm_all_reduce(handle, in, 8, static_cast<allfold_dtype>(12), kSum, stream, out));
    refused(
        allfold_comm_all_reduce(handle, in, 8, kFloat, static_cast<allfold_op>(-1), stream, out));
    refused(allfold_comm_all_reduce(handle, in, 8, kFloat, kSum, stream, in + 4));
    refused(allfold_comm_all_reduce(handle, in + 1, 8, kFloat, kSum, stream, out));
    refused(allfold_comm_all_reduce(handle, in, uint64_t{1} << 62, kFloat, kSum, stream, in));
    refused(allfold_comm_all_gather(handle, out + 32, 8, kFloat, stream, out));
    refused(allfold_comm_reduce_scatter(handle, in, 8, kFloat, kSum, stream, in + 32));
    refused(allfold_comm_broadcast(handle, in, 8, kFloat, 2, stream, out));
    refused(allfold_comm_broadcast(handle, in, 8, kFloat, -1, stream, out));
    refused(allfold_comm_all_reduce(handle, in, 8, kFloat, ALLFOLD_OP_BOR, stream, out));
    refused(
        allfold_comm_all_reduce(handle, in, 8, ALLFOLD_DTYPE_BOOL, ALLFOLD_OP_AVG, stream, out));
    refused(allfold_comm_reduce(handle, in, 8, kFloat, kSum, 0, stream, nullptr));
    refused(allfold_comm_reduce(handle, in, 8, kFloat, kSum, 2, stream, out));
    refused(allfold_comm_gather(handle, out + 32, 8, kFloat, 0, stream, out));
    refused(allfold_comm_scatter(handle, nullptr, 8, kFloat, 0, stream, out));
    refused(allfold_comm_alltoall(handle, in, 8, kFloat, stream, in));
    refused(allfold_comm_alltoall_transpose(handle, in, 3, 8, kFloat, stream, out));
    refused(allfold_comm_alltoall_transpose(handle, in, 2, 8, kFloat, stream, in));
    refused(
        allfold_comm_alltoall_transpose(handle, in, 1ULL << 32, 1ULL << 32, kFloat, stream, out));
    refused(norm(32769, kFloat, in + (4 << 20)));
    refused(norm(64, ALLFOLD_DTYPE_INT32, in + (4 << 20)));
    refused(norm(64, kFloat, out));
    refused(norm(64, kFloat, nullptr));
    refused(allfold_comm_all_reduce_rms_norm(handle, in, nullptr, in + (3 << 20), 1, 64, kFloat, 0,
                                             stream, out, in + (4 << 20)));
    const auto refused_norm = [&](const allfold_norm* given, const char* text) {
      MustFail(allfold_comm_all_reduce_norm(handle, in, nullptr, given, 1, 64, kFloat, stream, out,
                                            nullptr),
               ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, text);
    };
    refused_norm(nullptr, "norm is NULL");
    allfold_norm given{};
    refused_norm(&given, "sizeof(allfold_norm)");
    given.size = 48;  // That of the first release, which every later one must take.
    refused_norm(&given, "weight_dtype is int8");
    given.weight_dtype = kFloat;
    refused_norm(&given, "weight is NULL");
    given.weight = in + (3 << 20);
    given.quantization = static_cast<allfold_quantization>(3);
    refused_norm(&given, "quantization");
    given.quantization = ALLFOLD_QUANTIZATION_FP8_STATIC;
    refused_norm(&given, "quantized_output is NULL");
    struct {
      allfold_norm known;
      uint64_t added;
    } later = {given, 0};
    later.known.size = sizeof(later);
    refused_norm(&later.known, "quantized_output is NULL");
    later.added = 1;
    MustFail(allfold_comm_all_reduce_norm(handle, in, nullptr, &later.known, 1, 64, kFloat, stream,
                                          out, nullptr),
             ALLFOLD_ERROR_CODE_UNSUPPORTED, "later release");
    if (rank.on_gpu()) {
      std::vector<float> host(8);
      refused(allfold_comm_all_reduce(handle, host.data(), 8, kFloat, kSum, stream, out));
      refused(allfold_comm_all_reduce(handle, in, 8, kFloat, kSum, stream, host.data()));
    }
  }
  Must(allfold_comm_all_reduce(handle, nullptr, 0, kFloat, kSum, stream, nullptr));
  Batch(comm, {{}}).Run();
}

}  // namespace
}  // namespace allfold::multirank
