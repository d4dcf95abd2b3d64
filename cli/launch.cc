#include "cli/launch.h"

#include <allfold.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cli/process_group.h"
#include "core/base/parse.h"
#include "core/bootstrap/launcher.h"

namespace allfold::cli {
namespace {

// What PrepareCuda has added to the environment, which process ranks must not inherit.
std::vector<const char*>& AddedVariables() {
  static std::vector<const char*> names;
  return names;
}

void AddVariable(const char* name, const char* value) {
  if (!ReadVariable(name).empty()) return;
  setenv(name, value, /*replace=*/1);
  AddedVariables().push_back(name);
}

bool JoinsLauncher(const RankOptions& options) {
  const std::optional<bootstrap::LauncherPlace> place = bootstrap::FindLauncherPlace();
  if (!place) return false;
  if (!options.threads && (!options.ranks || options.ranks == place->world_size)) return true;
  // A launcher's only task, such as an interactive shell under srun, may start ranks of its own.
  // So may a process that has some of a launcher's variables, but no usable number of ranks.
  if (place->world_size.value_or(1) == 1) return false;
  throw UsageError("a launcher has started " + std::to_string(place->world_size.value_or(1)) +
                   " ranks, so leave out --ranks and --threads");
}

// The GPUs to use: none for the CPU.
int CountGpus(DeviceChoice device) {
  if (ParseWord(ReadVariable("ALLFOLD_DEVICE")) == "cpu") {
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

int RunThreads(int ranks, int gpus, int cpu, const std::function<int(Rank&)>& body) {
  const allfold_unique_id id = client::NewId();
  ThreadTeam team(ranks);
  std::vector<int> statuses(ranks);
  team.Run([&](int rank) {
    const Config config = NewConfig({}, gpus == 0 ? cpu : rank % gpus);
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
  const std::optional<bootstrap::LauncherPlace> place = bootstrap::FindLauncherPlace();
  return !place || place->rank.value_or(0) == 0;
}

int RunOnRanks(const RankOptions& options, std::FILE* notes,
               const std::function<int(Rank&)>& body) {
  PrepareCuda(options);
  const int gpus = CountGpus(options.device);
  // Where nobody asked for the CPU the library chooses it, and warns of GPUs that it cannot use.
  const bool asked =
      options.device != DeviceChoice::kAuto || !ReadVariable("ALLFOLD_DEVICE").empty();
  const int cpu = asked ? ALLFOLD_DEVICE_CPU : ALLFOLD_DEVICE_AUTO;
  if (JoinsLauncher(options)) {
    const Config config = NewConfig({}, gpus == 0 ? cpu : ALLFOLD_DEVICE_AUTO);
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
  if (threads) return RunThreads(ranks, gpus, cpu, body);
  BecomeLauncher(ranks, options.arguments);
}

}  // namespace allfold::cli
