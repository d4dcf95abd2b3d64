#include "core/bootstrap/launcher.h"

#include <array>
#include <charconv>
#include <initializer_list>

#include "core/base/parse.h"
#include "core/bootstrap/crypto.h"

namespace allfold::bootstrap {
namespace {

// Slurm's steps get a port from this range, which is below those that Linux hands out.
constexpr int kFirstSlurmPort = 20000;
constexpr int kSlurmPorts = 10000;

bool IsSet(const std::string& name) { return !ReadVariable(name).empty(); }

Error BadVariable(const std::string& name, const std::string& expected) {
  return {ErrorCode::kInvalidArgument,
          name + (IsSet(name) ? " is \"" + ReadVariable(name) + '"' : " is not set") +
              "; it must be " + expected};
}

int Integer(const std::string& name, int low, int high) {
  if (const std::optional<int> value = ParseInteger(ReadVariable(name), low, high)) return *value;
  throw BadVariable(name, "a number from " + std::to_string(low) + " to " + std::to_string(high));
}

std::string Job(std::initializer_list<const char*> names) {
  std::string job;
  for (const char* name : names)
    job.append(name).append("=").append(ReadVariable(name)).append("\n");
  return job;
}

bool AllRanksAreHere(const Launch& launch, const std::string& local_size) {
  return launch.world_size == 1 ||
         (IsSet(local_size) && Integer(local_size, 1, launch.world_size) == launch.world_size);
}

// MASTER_PORT itself belongs to PyTorch's store.
HostPort BesideTorchStore() {
  const int port = Integer("MASTER_PORT", 1, UINT16_MAX);
  if (!IsSet("MASTER_ADDR")) throw BadVariable("MASTER_ADDR", "the host of rank 0");
  return {ParseAddress(ReadVariable("MASTER_ADDR"), "MASTER_ADDR").host,
          static_cast<uint16_t>(port == UINT16_MAX ? port - 1 : port + 1)};
}

// The first host of a list such as "gpu[03-05,09]-ib,login".
std::string FirstHost(const std::string& name) {
  std::string host;
  bool in_range = false;
  bool skipping = false;
  for (const char c : ReadVariable(name)) {
    if (c == '[' || c == ']') {
      in_range = c == '[';
      skipping = false;
    } else if (in_range && (c == ',' || c == '-')) {
      skipping = true;
    } else if (c == ',') {
      break;
    } else if (!skipping) {
      host.push_back(c);
    }
  }
  if (host.empty() || in_range) throw BadVariable(name, "a list of hosts");
  return host;
}

void LocateOwn(Launch& launch) {
  const std::string text = ReadVariable("ALLFOLD_ID");
  if (text.empty() && launch.address) return;
  UniqueId id{};
  bool valid = text.size() == 2 * id.size();
  for (size_t i = 0; valid && i < id.size(); ++i) {
    const char* const end = text.data() + 2 * i + 2;
    valid = std::from_chars(end - 2, end, id[i], 16).ptr == end;
  }
  // The value is a secret, so no message shows it.
  if (!valid) {
    throw Error(ErrorCode::kInvalidArgument,
                "ALLFOLD_ID must be a unique ID as 256 hexadecimal digits, or else be unset with "
                "ALLFOLD_ADDRESS set to host:port");
  }
  launch.invitation = DecodeId(id, "ALLFOLD_ID");
}

void LocateTorchrun(Launch& launch) {
  launch.job = Job({"TORCHELASTIC_RUN_ID"});
  if (launch.address) return;
  if (AllRanksAreHere(launch, "LOCAL_WORLD_SIZE")) {
    // The count keeps out workers from before a restart. Each machine has its own count.
    launch.job += Job({"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"});
  } else {
    launch.address = BesideTorchStore();
  }
}

void LocateOpenMpi(Launch& launch) {
  launch.job =
      Job({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"});
  if (launch.address || AllRanksAreHere(launch, "OMPI_COMM_WORLD_LOCAL_SIZE")) return;
  if (!IsSet("MASTER_ADDR")) {
    throw BadVariable("ALLFOLD_ADDRESS",
                      "a host:port on rank 0's machine when mpirun starts ranks on several: pass "
                      "-x ALLFOLD_ADDRESS=host:port");
  }
  launch.address = BesideTorchStore();
}

void LocateSlurm(Launch& launch) {
  launch.job = Job({"SLURM_JOB_ID", "SLURM_STEP_ID"});
  if (launch.address || Integer("SLURM_STEP_NUM_NODES", 1, INT32_MAX) == 1) return;
  const std::string hash = Sha256(launch.job);
  const int offset = static_cast<uint8_t>(hash[0]) << 8 | static_cast<uint8_t>(hash[1]);
  launch.address = {FirstHost("SLURM_STEP_NODELIST"),
                    static_cast<uint16_t>(kFirstSlurmPort + offset % kSlurmPorts)};
}

struct Launcher {
  const char* rank;
  const char* world_size;
  const char* local_rank;
  // Whether the rank's variable alone shows this launcher. RANK is a common name, and a batch
  // script has SLURM_PROCID without being a step.
  bool distinctive;
  void (*locate)(Launch&);
};

// Inner launchers first: torchrun under srun sees the variables of both.
constexpr std::array kLaunchers = {
    Launcher{"ALLFOLD_RANK", "ALLFOLD_WORLD_SIZE", "ALLFOLD_LOCAL_RANK", true, LocateOwn},
    Launcher{"RANK", "WORLD_SIZE", "LOCAL_RANK", false, LocateTorchrun},
    Launcher{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", true,
             LocateOpenMpi},
    Launcher{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", false, LocateSlurm},
};

const Launcher& FindLauncher() {
  for (const Launcher& launcher : kLaunchers) {
    if (IsSet(launcher.rank) && (launcher.distinctive || IsSet(launcher.world_size))) {
      return launcher;
    }
  }
  throw Error(ErrorCode::kInvalidArgument,
              "no launcher was found: start the ranks with allfold run, torchrun, mpirun or srun, "
              "or set ALLFOLD_RANK, ALLFOLD_WORLD_SIZE and ALLFOLD_ID (RANK counts only with "
              "WORLD_SIZE, and SLURM_PROCID only with SLURM_STEP_NUM_TASKS)");
}

}  // namespace

Launch ReadLaunch() {
  const Launcher& launcher = FindLauncher();
  Launch launch;
  launch.world_size = Integer(launcher.world_size, 1, kMaxWorldSize);
  launch.rank = Integer(launcher.rank, 0, launch.world_size - 1);
  if (IsSet("ALLFOLD_ADDRESS")) {
    launch.address = ParseAddress(ReadVariable("ALLFOLD_ADDRESS"), "ALLFOLD_ADDRESS");
  }
  launcher.locate(launch);
  if (!launch.invitation && launch.address && launch.address->port == 0) {
    throw BadVariable("ALLFOLD_ADDRESS", "host:port");
  }
  return launch;
}

int LauncherLocalRank() {
  const Launcher& launcher = FindLauncher();
  return Integer(IsSet(launcher.local_rank) ? launcher.local_rank : launcher.rank, 0,
                 kMaxWorldSize - 1);
}

}  // namespace allfold::bootstrap
