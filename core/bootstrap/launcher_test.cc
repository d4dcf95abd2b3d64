#include "core/bootstrap/launcher.h"

#include <map>

#include "core/bootstrap/crypto.h"
#include "core/bootstrap/expectations.h"

namespace allfold::bootstrap {
namespace {

using enum ErrorCode;
using Variables = std::map<std::string, std::string>;

// Makes `variables` the whole environment while it lives.
class Environment {
 public:
  explicit Environment(const Variables& variables) {
    entries_.reserve(variables.size());
    for (const auto& [name, value] : variables) {
      pointers_.push_back(entries_.emplace_back(name).append("=").append(value).data());
    }
    pointers_.push_back(nullptr);
    environ = pointers_.data();
  }
  Environment(const Environment&) = delete;
  Environment& operator=(const Environment&) = delete;
  ~Environment() { environ = previous_; }

 private:
  char** const previous_ = environ;
  std::vector<std::string> entries_;
  std::vector<char*> pointers_;
};

Variables operator+(const Variables& base, Variables changes) {
  changes.insert(base.begin(), base.end());
  return changes;
}

const Variables kTorchrun = {{"RANK", " 1 "},
                             {"WORLD_SIZE", "4\n"},
                             {"LOCAL_WORLD_SIZE", "2"},
                             {"MASTER_ADDR", "head"},
                             {"MASTER_PORT", "29500"}};
const Variables kMpirun = {{"OMPI_COMM_WORLD_RANK", "2"},
                           {"OMPI_COMM_WORLD_SIZE", "4"},
                           {"OMPI_COMM_WORLD_LOCAL_RANK", "0"},
                           {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"}};
const Variables kSrun = {
    {"SLURM_PROCID", "3"},         {"SLURM_STEP_NUM_TASKS", "4"},
    {"SLURM_LOCALID", "1"},        {"SLURM_JOB_ID", "77"},
    {"SLURM_STEP_NUM_NODES", "2"}, {"SLURM_STEP_NODELIST", "r[1,2]-n[03-05,9],x"}};

const Variables kOneTask = {{"SLURM_PROCID", "0"},         {"SLURM_STEP_NUM_TASKS", "1"},
                            {"SLURM_LOCALID", "0"},        {"SLURM_JOB_ID", "77"},
                            {"SLURM_STEP_NUM_NODES", "1"}, {"SLURM_STEP_NODELIST", "n1"}};
const Variables kHydra = {
    {"PMI_RANK", "5"}, {"PMI_SIZE", "6"}, {"MPI_LOCALRANKID", "2"}, {"MPI_LOCALNRANKS", "3"}};
const Variables kAddress = {{"ALLFOLD_ADDRESS", "head:7"}};

Launch Read(const Variables& variables, uint16_t port = 0) {
  const Environment environment(variables);
  return ReadLaunch(port);
}

std::string Summary(const Variables& variables, uint16_t port = 0) {
  const Environment environment(variables);
  const Launch launch = ReadLaunch(port);
  const HostPort address = launch.address.value_or(HostPort{"here"});
  return std::to_string(launch.rank) + " of " + std::to_string(launch.world_size) + ", local " +
         std::to_string(LauncherLocalRank()) + ", " + address.host + ":" +
         std::to_string(address.port);
}

TEST(LauncherTest, TheInnermostLauncherCounts) {
  const Variables own = {
      {"ALLFOLD_RANK", "0"}, {"ALLFOLD_WORLD_SIZE", "1"}, {"ALLFOLD_ADDRESS", "[::1]:5"}};
  EXPECT_EQ(Read(kSrun).rank, 3);
  EXPECT_EQ(Read(kSrun + kMpirun).rank, 2);
  EXPECT_EQ(Read(kSrun + kMpirun + kTorchrun).rank, 1);
  EXPECT_EQ(Read(kSrun + kMpirun + kTorchrun + own).rank, 0);
  const Environment environment(kSrun);
  EXPECT_EQ(LauncherLocalRank(), 1);
}

TEST(LauncherTest, FindsWhereToMeet) {
  const HostPort torch = Read(kTorchrun).address.value();
  EXPECT_EQ(torch.host + ":" + std::to_string(torch.port), "head:29501");
  EXPECT_EQ(Read(kTorchrun + Variables{{"ALLFOLD_ADDRESS", " other:7 "}}).address->port, 7);
  EXPECT_EQ(Read(kSrun).address->host, "r1-n03");
  EXPECT_NE(Read(kSrun).address->port,
            Read(kSrun + Variables{{"SLURM_STEP_ID", "1"}}).address->port);
  EXPECT_FALSE(Read(kSrun + Variables{{"SLURM_STEP_NUM_NODES", "1"}}).address);
  EXPECT_FALSE(Read(kMpirun).address);

  const Variables restarted = {{"TORCHELASTIC_RESTART_COUNT", "1"}};
  const Variables local = kTorchrun + Variables{{"LOCAL_WORLD_SIZE", "4"}};
  EXPECT_FALSE(Read(local).address);
  EXPECT_NE(Read(local).job, Read(local + restarted).job);
  EXPECT_EQ(Read(kTorchrun).job, Read(kTorchrun + restarted).job);
}

TEST(LauncherTest, ErrorsNameTheVariable) {
  const auto refused = [](const Variables& base, const std::string& name, const std::string& value,
                          const std::string& text = "") {
    ExpectError(kInvalidArgument, kNoRank, text.empty() ? name : text,
                [&] { Read(base + Variables{{name, value}}); });
  };
  refused({}, "SLURM_PROCID", "0", "no launcher");
  for (const char* value : {"4", "-1", "1x", "99999999999"}) refused(kTorchrun, "RANK", value);
  refused(kTorchrun, "WORLD_SIZE", "1025");
  refused(kTorchrun, "MASTER_PORT", "");
  refused(kTorchrun, "MASTER_ADDR", "");
  refused(kTorchrun, "ALLFOLD_ADDRESS", "head");
  refused(kSrun, "SLURM_STEP_NODELIST", "n[1");
  refused(kMpirun, "OMPI_COMM_WORLD_LOCAL_SIZE", "2", "-x ALLFOLD_ADDRESS");
  for (const std::string& id : {std::string(), std::string(256, '0'), std::string(256, 'g')}) {
    refused({{"ALLFOLD_RANK", "0"}, {"ALLFOLD_WORLD_SIZE", "1"}}, "ALLFOLD_ID", id);
  }
}

TEST(LauncherTest, LaunchedProcessesJoin) {
  const UniqueId id = GenerateUniqueId("");
  const int port = DecodeId(GenerateUniqueId("127.0.0.1")).address.port;
  const Variables torchrun = {{"WORLD_SIZE", "2"},
                              {"MASTER_ADDR", "127.0.0.1"},
                              {"MASTER_PORT", std::to_string(port - 1)},
                              {"TORCHELASTIC_RUN_ID", Hex(RandomBytes(8))}};
  const Variables own = {
      {"ALLFOLD_WORLD_SIZE", "2"},
      {"ALLFOLD_ID", Hex({reinterpret_cast<const char*>(id.data()), id.size()})}};
  for (const Variables& launch : {own, torchrun, torchrun + Variables{{"LOCAL_WORLD_SIZE", "2"}}}) {
    const auto join = [&](int rank) {
      const char* const name = launch == own ? "ALLFOLD_RANK" : "RANK";
      const Environment environment(launch + Variables{{name, std::to_string(rank)}});
      Health health;
      EXPECT_EQ(JoinByLauncher("token", {&health, kPatience, {}})->AllGatherValue("ranks", rank),
                std::vector({0, 1}));
    };
    Process process([&] { join(0); });
    join(1);
    EXPECT_TRUE(process.Passes());
  }
}

TEST(LauncherTest, ReadsEachMpiLauncher) {
  const Variables size = {{"ALLFOLD_WORLD_SIZE", "6"}};
  const Variables over_port = {
      {"PMI_ID", "5"}, {"PMI_PORT", "n:1"}, {"MPI_LOCALRANKID", "2"}, {"MPI_LOCALNRANKS", "3"}};
  const Variables mvapich = {{"PMI_ID", "5"},
                             {"PMI_PORT", "n:1"},
                             {"MV2_COMM_WORLD_RANK", "5"},
                             {"MV2_COMM_WORLD_SIZE", "6"},
                             {"MV2_COMM_WORLD_LOCAL_RANK", "2"},
                             {"MV2_COMM_WORLD_LOCAL_SIZE", "3"}};
  const Variables pals = {{"PALS_LOCAL_RANKID", "2"}, {"PALS_LOCAL_SIZE", "3"}};
  const Variables cray = pals + Variables{{"PMI_RANK", "5"}, {"PMI_SIZE", "6"}};
  const Variables pmix = pals + Variables{{"PMIX_RANK", "5"}, {"PMIX_NAMESPACE", "job"}};
  const Variables pmi2_shell = kOneTask + Variables{{"PMI_JOBID", "77.0"}};
  for (const Variables& outer : {Variables(), kOneTask, pmi2_shell}) {
    for (const Variables& inner : {kHydra, over_port + size, mvapich, cray, pmix + size}) {
      EXPECT_EQ(Summary(outer + inner + kAddress), "5 of 6, local 2, head:7");
      ExpectError(kInvalidArgument, kNoRank, "ALLFOLD_ADDRESS", [&] { Read(outer + inner); });
    }
  }
  EXPECT_EQ(Summary(kHydra + Variables{{"MASTER_ADDR", "head"}, {"MASTER_PORT", "8"}}),
            "5 of 6, local 2, head:9");
  EXPECT_EQ(Summary(kSrun + kHydra, 9), "5 of 6, local 2, r1-n03:9");
  EXPECT_EQ(Read(kHydra + kMpirun).rank, 2);
}

TEST(LauncherTest, ARankOfUnknownSizeNeverRunsAlone) {
  const Variables pmi2_shell = kOneTask + Variables{{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}};
  for (const Variables& outer : {Variables(), kOneTask, pmi2_shell}) {
    for (const Variables& inner : {Variables{{"PMIX_RANK", "0"}},
                                   Variables{{"PMIX_RANK", "0"}, {"PMIX_NAMESPACE", "prte@1"}},
                                   Variables{{"PMI_ID", "0"}, {"PMI_PORT", "n:1"}}}) {
      ExpectError(kInvalidArgument, kNoRank, "ALLFOLD_WORLD_SIZE is not set",
                  [&] { Read(outer + inner); });
    }
  }
  ExpectError(kInvalidArgument, kNoRank, "PMI_SIZE",
              [&] { Read(kOneTask + Variables{{"PMI_RANK", "0"}}); });
  ExpectError(kInvalidArgument, kNoRank, "MPI_LOCALNRANKS", [&] {
    Read(pmi2_shell + Variables{{"PMI_ID", "0"}, {"PMI_PORT", "n:1"}, {"MPI_LOCALNRANKS", "2"}});
  });
}

TEST(LauncherTest, WhatSlurmsPlugInsSetChangesNothing) {
  for (const Variables& added : {
           Variables{{"PMI_RANK", "3"}, {"PMI_SIZE", "4"}, {"PMI_FD", "9"}, {"PMI_JOBID", "77.0"}},
           Variables{{"PMIX_RANK", "3"}, {"PMIX_NAMESPACE", "slurm.pmix.77.0"}},
           Variables{{"PMI_RANK", "3"}, {"PMI_SIZE", "4"}, {"PMI_LOCAL_SIZE", "2"}},
           Variables{{"MV2_COMM_WORLD_RANK", "3"}, {"MV2_COMM_WORLD_SIZE", "4"}},
           Variables{{"PMI_RANK", ""}, {"PMIX_RANK", " "}},
           // Those of the shell that ran srun.
           Variables{{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}},
           Variables{{"PMIX_RANK", "0"}, {"PMIX_NAMESPACE", "slurm.pmix.77.0"}},
       }) {
    EXPECT_EQ(Summary(kSrun + added), Summary(kSrun));
    EXPECT_EQ(Read(kSrun + added).job, Read(kSrun).job);
  }
}

TEST(LauncherTest, APortCanBeChosen) {
  EXPECT_EQ(Summary(kTorchrun + Variables{{"MASTER_PORT", ""}}, 9), "1 of 4, local 1, head:9");
  EXPECT_EQ(Summary(kSrun, 9), "3 of 4, local 1, r1-n03:9");
  EXPECT_EQ(Summary(kSrun + kAddress, 9), "3 of 4, local 1, head:7");
  EXPECT_EQ(Summary(kSrun + Variables{{"ALLFOLD_ADDRESS", "head"}}, 9), "3 of 4, local 1, head:9");
  EXPECT_EQ(Summary(kMpirun, 9), "2 of 4, local 0, here:0");
}

TEST(LauncherTest, AValueStaysPlainText) {
  ExpectError(kInvalidArgument, kNoRank, R"("1\x1b[2J\x0a2")",
              [&] { Read(kTorchrun + Variables{{"RANK", "1\x1b[2J\n2"}}); });
}

}  // namespace
}  // namespace allfold::bootstrap
