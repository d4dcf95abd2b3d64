#include "core/bootstrap/launcher.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <initializer_list>
#include <vector>

#include "core/base/parse.h"
#include "core/bootstrap/ancestry.h"
#include "core/bootstrap/crypto.h"

namespace allfold::bootstrap {
namespace {

// Slurm's steps get a port from this range, which is below those that Linux hands out.
constexpr int kFirstSlurmPort = 20000;
constexpr int kSlurmPorts = 10000;

constexpr size_t kMaxShownValue = 300;
constexpr const char* kOwnWorldSize = "ALLFOLD_WORLD_SIZE";

bool IsSet(const std::string& name) { return !ReadVariable(name).empty(); }

// The first that is set, or else the last.
const char* FirstSet(std::initializer_list<const char*> names) {
  return *std::ranges::find_if(names.begin(), names.end() - 1, IsSet);
}

Error BadVariable(const std::string& name, const std::string& expected) {
  return {ErrorCode::kInvalidArgument,
          name +
              (IsSet(name) ? " is \"" + PlainText(ReadVariable(name), kMaxShownValue) + '"'
                           : " is not set") +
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
HostPort BesideTorchStore(uint16_t port) {
  if (port == 0) {
    const int stores = Integer("MASTER_PORT", 1, UINT16_MAX);
    port = stores == UINT16_MAX ? stores - 1 : stores + 1;
  }
  if (!IsSet("MASTER_ADDR")) throw BadVariable("MASTER_ADDR", "the host of rank 0");
  return {ParseAddress(ReadVariable("MASTER_ADDR"), "MASTER_ADDR").host, port};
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

void LocateOwn(Launch& launch, uint16_t /*port*/) {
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

void LocateTorchrun(Launch& launch, uint16_t port) {
  launch.job = Job({"TORCHELASTIC_RUN_ID"});
  if (launch.address) return;
  if (AllRanksAreHere(launch, "LOCAL_WORLD_SIZE")) {
    // The count keeps out workers from before a restart. Each machine has its own count.
    launch.job += Job({"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"});
  } else {
    launch.address = BesideTorchStore(port);
  }
}

void LocateOpenMpi(Launch& launch, uint16_t port) {
  launch.job =
      Job({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"});
  if (launch.address || AllRanksAreHere(launch, "OMPI_COMM_WORLD_LOCAL_SIZE")) return;
  if (!IsSet("MASTER_ADDR")) {
    throw BadVariable("ALLFOLD_ADDRESS",
                      "a host:port on rank 0's machine when mpirun starts ranks on several: pass "
                      "-x ALLFOLD_ADDRESS=host:port");
  }
  launch.address = BesideTorchStore(port);
}

void LocateSlurm(Launch& launch, uint16_t port) {
  launch.job = Job({"SLURM_JOB_ID", "SLURM_STEP_ID"});
  if (launch.address || Integer("SLURM_STEP_NUM_NODES", 1, INT32_MAX) == 1) return;
  const std::string hash = Sha256(launch.job);
  const int offset = static_cast<uint8_t>(hash[0]) << 8 | static_cast<uint8_t>(hash[1]);
  launch.address = {
      FirstHost("SLURM_STEP_NODELIST"),
      port != 0 ? port : static_cast<uint16_t>(kFirstSlurmPort + offset % kSlurmPorts)};
}

// A batch script has SLURM_PROCID without being a step.
bool InStep() { return IsSet("SLURM_PROCID") && IsSet("SLURM_STEP_NUM_TASKS"); }

// Hydra is the mpiexec of MPICH, Intel MPI and MVAPICH. Its proxy starts the ranks of one machine.
bool UnderHydra() { return IsSet("MPI_LOCALNRANKS"); }

bool IsHydraProxy(const Ancestor& process) { return process.name.ends_with("pmi_proxy"); }

// MPICH names its job in no variable, so the process that started the ranks stands for it. Between
// that and a rank there may be scripts and containers, which were given the rank's variables.
std::string StarterOfRanks() {
  const std::vector<Ancestor> ancestors = Ancestors();
  auto starter = std::ranges::find_if(ancestors, IsHydraProxy);
  if (starter != ancestors.end()) return starter->identity;
  const char* const rank = FirstSet({"PMI_RANK", "MV2_COMM_WORLD_RANK", "PMI_ID", "PMIX_RANK"});
  starter = std::ranges::find_if_not(ancestors, [&](const Ancestor& process) {
    return process.StartedWith(rank, ReadVariable(rank));
  });
  // These two adopt the orphans of every job.
  if (starter == ancestors.end() || starter->pid == "1" || starter->name == "systemd") {
    throw BadVariable("ALLFOLD_ADDRESS",
                      "a host:port of this job's own when the launcher neither names the job nor "
                      "can be seen among a rank's parent processes");
  }
  return starter->identity;
}

bool PmiRanksAreHere(const Launch& launch) {
  const char* const local_size = FirstSet(
      {"MPI_LOCALNRANKS", "PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"});
  // It is checked even for one rank, whose variables may be those of an outer launcher.
  if (IsSet(local_size)) return Integer(local_size, 1, launch.world_size) == launch.world_size;
  return launch.world_size == 1 ||
         ReadVariable(FirstSet({"SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_NODES"})) == "1";
}

void LocatePmi(Launch& launch, uint16_t port) {
  // Under Hydra these are left over from outside, and may differ between machines.
  if (!UnderHydra()) launch.job = Job({"PALS_APID", "PMIX_NAMESPACE"});
  const bool here = PmiRanksAreHere(launch);
  if (launch.address || launch.world_size == 1) return;
  if (here) {
    launch.job +=
        Job({"I_MPI_HYDRA_UUID", "PMI_PORT", "PMI_JOBID", "SLURM_JOB_ID", "SLURM_STEP_ID"});
    // Slurm's namespace names the step, which may hold several jobs.
    const bool named = UnderHydra() ? IsSet("I_MPI_HYDRA_UUID")
                                    : !InStep() && IsSet(FirstSet({"PALS_APID", "PMIX_NAMESPACE"}));
    if (!named) launch.job += StarterOfRanks();
  } else if (IsSet("MASTER_ADDR") && (port != 0 || IsSet("MASTER_PORT"))) {
    launch.address = BesideTorchStore(port);
  } else if (UnderHydra() && InStep() && IsSet("SLURM_STEP_NUM_NODES")) {
    LocateSlurm(launch, port);  // Hydra starts its proxies as a step.
  }
  if (here || launch.address) return;
  throw BadVariable("ALLFOLD_ADDRESS",
                    "a host:port on rank 0's machine unless the MPI launcher says that all ranks "
                    "are on one: export it before mpiexec");
}

// Whether a launcher's variables say only what Slurm's do, as when srun's own plug-in sets them.
bool RepeatsSlurm(const char* rank, const char* world_size) {
  const std::string tasks = ReadVariable("SLURM_STEP_NUM_TASKS");
  return InStep() && ReadVariable(rank) == ReadVariable("SLURM_PROCID") &&
         (IsSet(world_size) ? ReadVariable(world_size) == tasks : tasks != "1");
}

// srun --mpi=pmi2 sets these too, and any srun passes on those of the shell that runs it.
bool PmiCounts() {
  if (!InStep()) return true;
  if (!UnderHydra())
    return ReadVariable("PMI_SIZE") != "1" && !RepeatsSlurm("PMI_RANK", "PMI_SIZE");
  // Either may have started the other. Hydra counts unless a step of several tasks is nearer.
  for (const Ancestor& process : Ancestors()) {
    if (IsHydraProxy(process)) return true;
    if (process.name == "slurmstepd") return ReadVariable("SLURM_STEP_NUM_TASKS") == "1";
  }
  return true;
}

bool PmixCounts() {
  if (!IsSet("PMIX_NAMESPACE")) return !RepeatsSlurm("PMIX_RANK", kOwnWorldSize);
  return !InStep() || !ReadVariable("PMIX_NAMESPACE").starts_with("slurm.pmix.");
}

struct Launcher {
  const char* rank;
  const char* world_size;
  std::array<const char*, 3> local_rank;  // The first that is set counts.
  bool (
      *counts)();  // Whether the rank's variable, being set, shows this launcher. Null for always.
  void (*locate)(Launch&, uint16_t port);
};

constexpr std::array kPmiLocalRank = {"MPI_LOCALRANKID", "PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"};

// Inner launchers first: torchrun under srun sees the variables of both. PMI over a port and PMIx
// tell the size only to their own libraries, so the user must.
constexpr std::array kLaunchers = {
    Launcher{"ALLFOLD_RANK", kOwnWorldSize, {"ALLFOLD_LOCAL_RANK"}, nullptr, LocateOwn},
    Launcher{
        "RANK", "WORLD_SIZE", {"LOCAL_RANK"}, [] { return IsSet("WORLD_SIZE"); }, LocateTorchrun},
    Launcher{"OMPI_COMM_WORLD_RANK",
             "OMPI_COMM_WORLD_SIZE",
             {"OMPI_COMM_WORLD_LOCAL_RANK"},
             nullptr,
             LocateOpenMpi},
    Launcher{"PMI_RANK", "PMI_SIZE", kPmiLocalRank, PmiCounts, LocatePmi},
    Launcher{"MV2_COMM_WORLD_RANK",
             "MV2_COMM_WORLD_SIZE",
             {"MV2_COMM_WORLD_LOCAL_RANK"},
             [] { return !RepeatsSlurm("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"); },
             LocatePmi},
    Launcher{"PMI_ID", kOwnWorldSize, kPmiLocalRank, [] { return IsSet("PMI_PORT"); }, LocatePmi},
    Launcher{"PMIX_RANK", kOwnWorldSize, kPmiLocalRank, PmixCounts, LocatePmi},
    Launcher{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", {"SLURM_LOCALID"}, InStep, LocateSlurm},
};

const Launcher* InnermostLauncher() {
  for (const Launcher& launcher : kLaunchers) {
    if (IsSet(launcher.rank) && (launcher.counts == nullptr || launcher.counts())) return &launcher;
  }
  return nullptr;
}

const Launcher& FindLauncher() {
  if (const Launcher* launcher = InnermostLauncher()) return *launcher;
  throw Error(ErrorCode::kInvalidArgument,
              "no launcher was found: start the ranks with allfold run, torchrun, mpirun, mpiexec "
              "or srun, or set ALLFOLD_RANK, ALLFOLD_WORLD_SIZE and ALLFOLD_ID (RANK counts only "
              "with WORLD_SIZE, and SLURM_PROCID only with SLURM_STEP_NUM_TASKS)");
}

}  // namespace

std::optional<LauncherPlace> FindLauncherPlace() {
  const Launcher* launcher = InnermostLauncher();
  if (launcher == nullptr) return std::nullopt;
  return LauncherPlace{ParseInteger(ReadVariable(launcher->rank), 0, INT32_MAX),
                       ParseInteger(ReadVariable(launcher->world_size), 1, INT32_MAX)};
}

Launch ReadLaunch(uint16_t port) {
  const Launcher& launcher = FindLauncher();
  if (!IsSet(launcher.world_size)) {
    throw BadVariable(launcher.world_size, std::string("the number of ranks, since ") +
                                               launcher.rank + " makes this process one of them");
  }
  Launch launch;
  launch.world_size = Integer(launcher.world_size, 1, kMaxWorldSize);
  launch.rank = Integer(launcher.rank, 0, launch.world_size - 1);
  if (IsSet("ALLFOLD_ADDRESS")) {
    launch.address = ParseAddress(ReadVariable("ALLFOLD_ADDRESS"), "ALLFOLD_ADDRESS");
    if (launch.address->port == 0) launch.address->port = port;
  }
  launcher.locate(launch, port);
  if (!launch.invitation && launch.address && launch.address->port == 0) {
    throw BadVariable("ALLFOLD_ADDRESS", "host:port");
  }
  return launch;
}

int LauncherLocalRank() {
  const Launcher& launcher = FindLauncher();
  for (const char* name : launcher.local_rank) {
    if (name != nullptr && IsSet(name)) return Integer(name, 0, kMaxWorldSize - 1);
  }
  return Integer(launcher.rank, 0, kMaxWorldSize - 1);
}

}  // namespace allfold::bootstrap
