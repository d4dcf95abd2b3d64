#include "cli/launch.h"

#include <allfold.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cli/process_group.h"
#include "core/base/parse.h"

namespace allfold::cli {
namespace {

// What PrepareCuda has added to the environment, which process ranks must not inherit.
std::vector<const char*>& AddedVariables() {
  static std::vector<const char*> names;
  return names;
}

void AddVariable(const char* name, const char* value) {
  if (std::getenv(name) != nullptr) return;
  setenv(name, value, /*replace=*/0);
  AddedVariables().push_back(name);
}

struct LauncherPlace {
  long rank;
  long world_size;
};

// Only decides whether there is a launcher. The library reads these again, and checks them.
std::optional<LauncherPlace> FindLauncher() {
  constexpr std::array<std::pair<const char*, const char*>, 4> kVariables = {{
      {"ALLFOLD_RANK", "ALLFOLD_WORLD_SIZE"},
      {"RANK", "WORLD_SIZE"},
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
      {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
  }};
  for (const auto& [rank_name, size_name] : kVariables) {
    const char* rank = std::getenv(rank_name);
    const char* size = std::getenv(size_name);
    if (rank != nullptr && size != nullptr) {
      return LauncherPlace{std::strtol(rank, nullptr, 10), std::strtol(size, nullptr, 10)};
    }
  }
  return std::nullopt;
}

bool JoinsLauncher(const RankOptions& options) {
  const std::optional<LauncherPlace> place = FindLauncher();
  if (!place) return false;
  if (!options.threads && (!options.ranks || *options.ranks == place->world_size)) return true;
  // A launcher's only task, such as an interactive shell under srun, may start ranks of its own.
  if (place->world_size == 1) return false;
  throw UsageError("a launcher has started " + std::to_string(place->world_size) +
                   " ranks, so leave out --ranks and --threads");
}

// The GPUs to use: none for the CPU.
int CountGpus(DeviceChoice device) {
  const char* variable = std::getenv("ALLFOLD_DEVICE");
  if (variable != nullptr && ParseWord(variable) == "cpu") {
    if (device == DeviceChoice::kAuto) return 0;
    unsetenv("ALLFOLD_DEVICE");  // The flag wins.
  }
  if (device == DeviceChoice::kCpu) return 0;
  const int gpus = allfold_device_count();
  if (gpus == 0 && device == DeviceChoice::kCuda) {
    throw std::runtime_error("--device cuda: no GPU can be used; 'allfold doctor' says why");
  }
  return gpus;
}

int Serve(Comm comm, ThreadTeam* team, const std::function<int(Rank&)>& body) {
  Rank rank(std::move(comm), team);
  try {
    const int status = body(rank);
    // A launcher stops all ranks when one exits with a failure, so let rank 0 finish printing.
    rank.Barrier();
    return status;
  } catch (const std::exception& error) {
    // Whichever rank exits first then shows the cause.
    allfold_comm_abort(rank.comm(), error.what());
    throw;
  }
}

int RunThreads(int ranks, int gpus, const std::function<int(Rank&)>& body) {
  const allfold_unique_id id = client::NewId();
  ThreadTeam team(ranks);
  std::vector<int> statuses(ranks);
  team.Run([&](int rank) {
    const Config config = NewConfig({}, gpus == 0 ? ALLFOLD_DEVICE_CPU : rank % gpus);
    const auto has_failed = [](void* context) {
      return static_cast<const ThreadTeam*>(context)->failed();
    };
    Check(allfold_config_set_interrupt_callback(config.get(), has_failed, &team));
    statuses[rank] = Serve(client::Join(id, rank, ranks, config), &team, body);
  });
  return std::ranges::max(statuses);
}

// Executing anew sheds the threads and state of CUDA, which must not be forked.
[[noreturn]] void BecomeLauncher(int ranks, const std::vector<std::string>& arguments) {
  std::string self(PATH_MAX, '\0');
  self.resize(CheckSystem(static_cast<int>(readlink("/proc/self/exe", self.data(), self.size())),
                          "cannot find this program in /proc"));
  std::vector<std::string> command = {self, "run", "-n", std::to_string(ranks), "--", self};
  command.insert(command.end(), arguments.begin(), arguments.end());
  for (const char* name : AddedVariables()) unsetenv(name);
  std::fflush(nullptr);
  throw ExecError(Exec(command), std::generic_category(), "cannot run " + self);
}

}  // namespace

void PrepareCuda(const RankOptions& options) {
  if (JoinsLauncher(options) || (options.ranks && !options.threads)) return;
  // Each rank needs its own hardware queue, and loading a kernel waits for running ones.
  AddVariable("CUDA_DEVICE_MAX_CONNECTIONS", "32");
  AddVariable("CUDA_MODULE_LOADING", "EAGER");
}

bool IsFirstProcess() {
  const std::optional<LauncherPlace> place = FindLauncher();
  return !place || place->rank == 0;
}

int RunOnRanks(const RankOptions& options, std::FILE* notes,
               const std::function<int(Rank&)>& body) {
  PrepareCuda(options);
  const int gpus = CountGpus(options.device);
  if (JoinsLauncher(options)) {
    const Config config = NewConfig({}, gpus == 0 ? ALLFOLD_DEVICE_CPU : ALLFOLD_DEVICE_AUTO);
    return Serve(Make<Comm>(allfold_comm_new_from_env, config.get()), nullptr, body);
  }
  const int ranks = options.ranks.value_or(std::max(gpus, 2));
  const bool threads = options.threads || (gpus == 1 && !options.ranks);
  if (gpus > 0 && ranks > gpus) {
    std::fprintf(notes, "# %d ranks share %s\n", ranks,
                 gpus == 1 ? "one GPU, so no link between GPUs is measured."
                           : "fewer GPUs, so some of their data crosses no link.");
    if (!threads)
      std::fputs("# Without MPS, processes take turns on a GPU: try --threads.\n", notes);
  }
  if (threads) return RunThreads(ranks, gpus, body);
  BecomeLauncher(ranks, options.arguments);
}

}  // namespace allfold::cli
