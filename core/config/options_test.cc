#include "core/config/options.h"

#include <gtest/gtest.h>

#include <chrono>
#include <cstdlib>
#include <initializer_list>
#include <utility>

#include "core/base/test_errors.h"

namespace allfold {
namespace {

using namespace std::chrono_literals;

class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) { setenv(name, value, 1); }
  ~Variable() { unsetenv(name_); }

 private:
  const char* name_;
};

Settings With(const char* name, const char* value) {
  Options options;
  options.Set(name, value);
  return options.Resolve(nullptr).settings;
}

void ExpectRefused(const char* name, std::initializer_list<const char*> values) {
  for (const char* value : values) {
    EXPECT_TRUE(Throws(ErrorCode::kInvalidArgument, name, [&] { With(name, value); }))
        << name << "=" << value;
  }
}

TEST(Options, Sizes) {
  for (const char* text :
       {"8M", "8MiB", "8mb", " 8 m\n", "8192K", "8388608", "8388608B", "0.0078125G"}) {
    EXPECT_EQ(With("native_max_size", text).native_max_size, 8388608U) << text;
  }
  EXPECT_EQ(With("one_shot_max_size", "1.5M").one_shot_max_size, 1572864U);
  EXPECT_EQ(With("one_shot_max_size", "0.01K").one_shot_max_size, 10U);
  EXPECT_EQ(With("two_shot_max_size", "0").two_shot_max_size, 0U);
  EXPECT_FALSE(With("two_shot_max_size", " AUTO").two_shot_max_size);
  ExpectRefused("native_max_size",
                {"", "M", "-1", "-0", "8X", "8MM", "8 M B", "1.5", "1024.5", "1,5M", "0x10", "nan",
                 "inf", "1e30", "18446744073709551616", "99999999999G"});
  ExpectRefused("workspace_size", {"auto", "1023K", "1025G"});
}

TEST(Options, WhereToMeet) {
  EXPECT_EQ(With("join_port", " 65535 ").join_port, 65535);
  EXPECT_FALSE(With("join_port", "Auto").join_port);
  ExpectRefused("join_port", {"0", "65536", "-1", "http"});
  const Variable variable("ALLFOLD_LISTEN_ADDRESS", " [::]:80 ");
  EXPECT_EQ(Options().Resolve(nullptr).settings.listen_address, "[::]:80");
}

TEST(Options, Times) {
  for (const char* text : {"30", "30s", "30.0", " 30 S ", "30000ms", "0.5m", "3e1"}) {
    EXPECT_EQ(With("timeout", text).timeout, 30s) << text;
  }
  EXPECT_EQ(With("timeout", "500ms").timeout, 500ms);
  EXPECT_EQ(With("timeout", "2h").timeout, 2h);
  ExpectRefused("timeout", {"", "0", "0.1ns", "-1", "soon", "30x", "nan", "inf", "9000h"});
}

TEST(Options, SwitchesAndChoices) {
  for (const char* text : {"1", "true", "ON", " Yes "})
    EXPECT_TRUE(With("deterministic", text).deterministic) << text;
  for (const char* text : {"0", "FALSE", "off", "no"})
    EXPECT_FALSE(With("dependent_launch", text).dependent_launch) << text;
  EXPECT_EQ(With("Backend", "NCCL").backend, BackendChoice::kNccl);
  EXPECT_EQ(With("workspace_memory", " Host").workspace_memory, WorkspaceMemory::kHost);
  EXPECT_EQ(With("algorithm", "two-shot").algorithm, Algorithm::kTwoShot);
  EXPECT_EQ(With("log", "Warning").log, LogLevel::kWarn);
  EXPECT_EQ(With("log", "1").log, LogLevel::kInfo);
  EXPECT_EQ(With("device", "CPU").device, kCpuDevice);
  EXPECT_EQ(With("device", "cuda:3").device, 3);
  EXPECT_EQ(With("max_blocks", " 16").max_blocks, 16);
  EXPECT_EQ(With("token", " Se-cret ").token, "Se-cret");
  ExpectRefused("deterministic", {"", "2", "maybe"});
  ExpectRefused("algorithm", {"delegated", "ring"});
  ExpectRefused("max_blocks", {"0", "-1", "1025", "4.5", "4K"});
  ExpectRefused("device", {"-3", "cuda:", "gpu", "4294967296"});
  ExpectRefused("no_such_option", {"1"});
}

TEST(Options, ARefusedValueChangesNothing) {
  Options options;
  options.Set("max_blocks", "4");
  EXPECT_THROW(options.Set("max_blocks", "many"), Error);
  EXPECT_EQ(options.Resolve(nullptr).settings.max_blocks, 4);
}

TEST(Options, ExplicitThenParentThenEnvironment) {
  const Variable timeout("ALLFOLD_TIMEOUT", "7");
  const Variable blocks("ALLFOLD_MAX_BLOCKS", "wrong, but overridden");
  const Variable empty("ALLFOLD_DETERMINISTIC", " ");
  const Variable device("ALLFOLD_DEVICE", "cpu");
  Options options;
  options.Set("max_blocks", "3");
  options.SetDevice(kAutoDevice);
  const auto [parent, error] = options.Resolve(nullptr);
  EXPECT_FALSE(error);
  EXPECT_EQ(parent.timeout, 7s);
  EXPECT_EQ(parent.max_blocks, 3);
  EXPECT_EQ(parent.device, kCpuDevice);

  const Variable later("ALLFOLD_TIMEOUT", "9");
  Options changes;
  changes.Set("max_blocks", "auto");
  changes.SetDevice(1);
  const Settings group = changes.Resolve(&parent).settings;
  EXPECT_EQ(group.timeout, 7s);
  EXPECT_FALSE(group.max_blocks);
  EXPECT_EQ(group.device, kCpuDevice);
}

TEST(Options, AWrongVariableIsNamedAndTheRestStillApply) {
  const Variable wrong("ALLFOLD_WORKSPACE_SIZE", "lots");
  const Variable token("ALLFOLD_TOKEN", "secret");
  const Options::Resolved resolved = Options().Resolve(nullptr);
  ASSERT_TRUE(resolved.error);
  EXPECT_TRUE(Throws(ErrorCode::kInvalidArgument, "ALLFOLD_WORKSPACE_SIZE cannot be \"lots\"",
                     [&] { throw Error(*resolved.error); }));
  EXPECT_EQ(resolved.settings.token, "secret");
}

TEST(Options, ALogCallbackRaisesOnlyTheDefaultLevel) {
  Options options;
  EXPECT_EQ(options.Resolve(nullptr).settings.log, LogLevel::kOff);
  options.SetLogSink([](LogLevel, const char*) {});
  EXPECT_EQ(options.Resolve(nullptr).settings.log, LogLevel::kInfo);
  const Variable level("ALLFOLD_LOG", "off");
  EXPECT_EQ(options.Resolve(nullptr).settings.log, LogLevel::kOff);
}

TEST(Options, RanksMustAgreeOnWhatShapesACall) {
  using Pair = std::pair<const char*, const char*>;
  const std::string defaults = AgreedOptions({});
  for (const auto& [name, value] :
       {Pair{"deterministic", "1"}, Pair{"backend", "native"}, Pair{"workspace_memory", "host"},
        Pair{"algorithm", "one_shot"}, Pair{"workspace_size", "1M"}, Pair{"one_shot_max_size", "0"},
        Pair{"two_shot_max_size", "0"}, Pair{"native_max_size", "0"},
        Pair{"algorithm", "two_level"}, Pair{"two_level_min_size", "0"},
        Pair{"two_level_max_size", "0"}, Pair{"max_blocks", "1"}, Pair{"nccl_check_calls", "1"},
        Pair{"quorum", "ON"}, Pair{"device", "cpu"}}) {
    EXPECT_NE(AgreedOptions(With(name, value)), defaults) << name;
  }
  for (const auto& [name, value] :
       {Pair{"device", "1"}, Pair{"timeout", "1"}, Pair{"token", "x"}, Pair{"log", "debug"}}) {
    EXPECT_EQ(AgreedOptions(With(name, value)), defaults) << name;
  }
}

}  // namespace
}  // namespace allfold
