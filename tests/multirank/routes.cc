// Which way calls go, and what the library tells about it.
#include <atomic>
#include <cstdlib>

#include "tests/support/batch.h"

namespace allfold::multirank {
namespace {

// Runs an all-reduce of `bytes`, which the query and the counters must both put on this route.
void ExpectRoute(Comm& comm, uint64_t bytes, allfold_backend backend, allfold_algorithm algorithm,
                 const std::string& reason = "", Where where = Where::current()) {
  const Call call{.count = bytes / 2};
  const allfold_route route = comm.RouteOf(call.collective, call.count, call.dtype());
  Require(route.backend == backend && route.algorithm == algorithm &&
              std::string(route.reason).find(reason) != std::string::npos,
          Text("another route for ", bytes, " bytes than ", allfold_backend_get_name(route.backend),
               " ", allfold_algorithm_get_name(route.algorithm), ", as ", route.reason),
          where);
  const auto counters = [&] {
    std::pair<uint64_t, uint64_t> counts;
    Must(allfold_comm_get_counters(comm.get(), backend, algorithm, &counts.first, &counts.second));
    return counts;
  };
  const auto before = counters();
  Batch(comm, {call}).Run(where);
  Require(counters() == std::pair(before.first + 1, before.second + bytes),
          "the counters to grow by one call and its bytes", where);
}

allfold_backend Native(const Rank& rank) {
  if (rank.on_ucx()) return ALLFOLD_BACKEND_UCX;
  return rank.on_gpu() ? ALLFOLD_BACKEND_CUDA : ALLFOLD_BACKEND_HOST;
}

// The last rank fails the data check of peer access, and perhaps that of host memory too.
Options Broken(const Rank& rank, bool host_memory_too) {
  return {{"host_id", "one"},
          {"workspace_memory", "auto"},
          {"testing.fail_peer_check", rank.is_last() ? "true" : "false"},
          {"testing.fail_host_check", rank.is_last() && host_memory_too ? "true" : "false"}};
}

SCENARIO(Routes, SizesChooseTheAlgorithm, .cpu = "t2", .cuda = "t2 p2") {
  Comm comm = rank.Join({{"one_shot_max_size", "1K"}, {"two_shot_max_size", "8K"}});
  ExpectRoute(comm, 1024, Native(rank), ALLFOLD_ALGORITHM_ONE_SHOT);
  ExpectRoute(comm, 1026, Native(rank), ALLFOLD_ALGORITHM_TWO_SHOT);
  ExpectRoute(comm, 8192, Native(rank), ALLFOLD_ALGORITHM_TWO_SHOT);
  // The CPU's two-shot takes any size.
  ExpectRoute(comm, 8194, Native(rank),
              rank.on_gpu() ? ALLFOLD_ALGORITHM_CHUNKED : ALLFOLD_ALGORITHM_TWO_SHOT);
}

// The scenarios that run in each algorithm rely on this.
SCENARIO(Routes, AForcedAlgorithmServesEverySize, .cpu = "t2", .cuda = "t2", .nccl = "p2") {
  int algorithm = rank.on_nccl() ? ALLFOLD_ALGORITHM_DELEGATED : ALLFOLD_ALGORITHM_ONE_SHOT;
  rank.ForEachAlgorithm([&](Comm& comm) {
    for (const uint64_t bytes : {2, 2 << 20}) {
      ExpectRoute(comm, bytes, rank.on_nccl() ? ALLFOLD_BACKEND_NCCL : Native(rank),
                  static_cast<allfold_algorithm>(algorithm));
    }
    ++algorithm;
  });
}

SCENARIO(Routes, RanksThatShareAGpuCannotUseNccl, .cuda = "p2") {
  const auto join = [&](const Options& options, Comm& comm) {
    const Config config = rank.Configure(options);
    Must(allfold_config_set_device(config.get(), 0));
    return rank.TryJoin(config, comm);
  };
  Comm comm;
  MustFail(join({{"backend", "nccl"}}, comm), ALLFOLD_ERROR_CODE_UNSUPPORTED, "share a GPU");
  MustFail(join(Broken(rank, true), comm), ALLFOLD_ERROR_CODE_UNSUPPORTED, "share a GPU");
  Must(join({{"native_max_size", "1K"}}, comm));
  Require(comm.RouteOf(ALLFOLD_COLLECTIVE_ALL_REDUCE, 1 << 30, ALLFOLD_DTYPE_INT8).backend ==
              ALLFOLD_BACKEND_CUDA,
          "a large message to stay native");
}

SCENARIO(Routes, AFailedPeerCheckFallsBackToHostMemory, .cuda = "t3 p2") {
  Comm comm = rank.Join(Broken(rank, false));
  for (int life = 0; life < 2; ++life) {
    ExpectRoute(comm, 64, ALLFOLD_BACKEND_CUDA, ALLFOLD_ALGORITHM_ONE_SHOT,
                "through host memory, as the GPUs have no working peer access");
    ExpectRoute(comm, 2 << 20, ALLFOLD_BACKEND_CUDA, ALLFOLD_ALGORITHM_CHUNKED, "host memory");
    rank.Quietly([&] { Must(allfold_comm_shutdown(comm.get())); });
    rank.Quietly([&] { Must(allfold_comm_restart(comm.get())); });
  }
}

// In these three the ranks are on one machine for allfold, and on several for NCCL.
SCENARIO(Routes, TwoFailedChecksFallBackToNccl, .nccl = "p2") {
  Comm comm = rank.Join(Broken(rank, true));
  ExpectRoute(comm, 64, ALLFOLD_BACKEND_NCCL, ALLFOLD_ALGORITHM_DELEGATED,
              "no working peer access, and cannot share host memory");
}

SCENARIO(Routes, NcclTakesOverAboveASize, .nccl = "p2") {
  Comm comm = rank.Join({{"host_id", "one"}, {"native_max_size", "8K"}, {"algorithm", "one_shot"}});
  Batch mixed(comm, {{.count = 64}, {.count = 5000}, {.count = 64}, {.count = 50'000}, {}});
  mixed.Replay(*mixed.Capture(CaptureMode::kGlobal));
  mixed.Run();
  ExpectRoute(comm, 8192, ALLFOLD_BACKEND_CUDA, ALLFOLD_ALGORITHM_ONE_SHOT);
  ExpectRoute(comm, 8194, ALLFOLD_BACKEND_NCCL, ALLFOLD_ALGORITHM_DELEGATED, "native_max_size");
}

SCENARIO(Routes, NcclsSwitchTurnsPeerAccessOff, .nccl = "p2") {
  if (rank.is_last()) setenv("NCCL_P2P_DISABLE", "1", 1);
  Comm comm = rank.Join({{"host_id", "one"}, {"workspace_memory", "auto"}});
  Comm on_device = rank.Join({{"host_id", "one"}, {"workspace_memory", "device"}});
  unsetenv("NCCL_P2P_DISABLE");
  ExpectRoute(comm, 64, ALLFOLD_BACKEND_CUDA, ALLFOLD_ALGORITHM_ONE_SHOT,
              "through host memory, as NCCL_P2P_DISABLE");
  ExpectRoute(on_device, 64, ALLFOLD_BACKEND_NCCL, ALLFOLD_ALGORITHM_DELEGATED, "NCCL_P2P_DISABLE");
}

// NCCL reads this variable at each start, and cannot start with a network that it does not know.
SCENARIO(Routes, WhereNcclCannotStartOnOneRankAllStayNative, .nccl = "p2") {
  std::atomic<int> warnings = 0;
  const Config config =
      rank.Configure({{"host_id", "one"}, {"native_max_size", "8K"}, {"log", "warn"}});
  const auto count = [](void* context, allfold_log_level, const char* message) {
    *static_cast<std::atomic<int>*>(context) +=
        std::strstr(message, "no NCCL route") != nullptr ? 1 : 0;
  };
  Must(allfold_config_set_log_callback(config.get(), count, &warnings));
  if (rank.is_last()) setenv("NCCL_NET", "missing", 1);
  Comm comm;
  Comm refused;
  Must(rank.TryJoin(config, comm));
  MustFail(rank.TryJoin(rank.Configure(), refused), ALLFOLD_ERROR_CODE_NCCL);
  unsetenv("NCCL_NET");
  Require(warnings == 1, Text("one warning, not ", warnings.load()));
  ExpectRoute(comm, 16384, ALLFOLD_BACKEND_CUDA, ALLFOLD_ALGORITHM_ONE_SHOT);

  Must(rank.TryJoin(config, comm));
  for (const bool broken : {true, false}) {
    Must(allfold_comm_shutdown(comm.get()));
    if (broken && rank.is_last()) setenv("NCCL_NET", "missing", 1);
    Must(allfold_comm_restart(comm.get()));
    unsetenv("NCCL_NET");
    ExpectRoute(comm, 16384, broken ? ALLFOLD_BACKEND_CUDA : ALLFOLD_BACKEND_NCCL,
                broken ? ALLFOLD_ALGORITHM_ONE_SHOT : ALLFOLD_ALGORITHM_DELEGATED);
  }
}

SCENARIO(Routes, AGroupInsideOneMachineIsNative, .nccl = "p4") {
  Comm parent = rank.Join({{"host_id", Text("machine", rank.index() / 2)}});
  Comm first = rank.Group(parent, {0, 1});
  Comm second = rank.Group(parent, {2, 3});
  ExpectRoute(first ? first : second, 64, ALLFOLD_BACKEND_CUDA, ALLFOLD_ALGORITHM_ONE_SHOT);
  ExpectRoute(parent, 64, ALLFOLD_BACKEND_NCCL, ALLFOLD_ALGORITHM_DELEGATED, "machines");
  Comm across = rank.Group(parent, {1, 2});
  parent.Free();
  if (across) ExpectRoute(across, 64, ALLFOLD_BACKEND_NCCL, ALLFOLD_ALGORITHM_DELEGATED);
}

SCENARIO(Routes, SeveralMachinesWithoutNcclAreRefused, .cpu = "t2 p2", .cuda = "p2") {
  Comm comm;
  const Config config =
      rank.Configure({{"host_id", Text("machine", rank.index())}, {"backend", "native"}});
  MustFail(rank.TryJoin(config, comm), ALLFOLD_ERROR_CODE_UNSUPPORTED, "several machines");
}

SCENARIO(Routes, TheLogNamesEachCall, .cpu = "t2", .cuda = "t2") {
  std::atomic<int> lines = 0;
  const Config config = rank.Configure({{"log", "debug"}, {"algorithm", "two_shot"}});
  const auto count = [](void* context, allfold_log_level level, const char* message) {
    const bool named = level == ALLFOLD_LOG_LEVEL_DEBUG && std::strstr(message, "two_shot");
    *static_cast<std::atomic<int>*>(context) += named ? 1 : 0;
  };
  Must(allfold_config_set_log_callback(config.get(), count, &lines));
  Comm comm;
  Must(rank.TryJoin(config, comm));
  rank.Barrier();
  lines = 0;
  Batch(comm, Calls(3)).Run();
  Require(lines == 3, Text("3 lines, not ", lines.load()));
}

}  // namespace
}  // namespace allfold::multirank
