#include "core/config/options.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <utility>

#include "core/base/parse.h"

namespace allfold {
namespace {

constexpr std::string_view kTestingPrefix = "testing.";
constexpr std::array kBackends = {"auto", "native", "nccl"};
constexpr std::array kWorkspaceMemories = {"auto", "device", "host"};
constexpr std::array kAlgorithms = {"one_shot", "two_shot", "chunked", "two_level"};
constexpr std::array kForcedAlgorithms = {Algorithm::kOneShot, Algorithm::kTwoShot,
                                          Algorithm::kChunked, Algorithm::kTwoLevel};
constexpr std::array kLogLevels = {"off", "error", "warn", "info", "debug"};

template <typename Field, typename Value>
bool Assign(Field& field, const std::optional<Value>& value) {
  if (value) field = static_cast<Field>(*value);
  return value.has_value();
}

template <typename Field, typename Value>
bool AssignOrAuto(std::optional<Field>& field, std::string_view text,
                  const std::optional<Value>& value) {
  field.reset();
  return ParseWord(text) == "auto" || Assign(field.emplace(), value);
}

template <typename Value>
std::optional<Value> Within(const std::optional<Value>& value, std::type_identity_t<Value> least,
                            std::type_identity_t<Value> most) {
  return value && *value >= least && *value <= most ? value : std::nullopt;
}

template <size_t N>
std::optional<size_t> ParseChoice(std::string_view text, const std::array<const char*, N>& names) {
  const size_t index = std::ranges::find(names, ParseWord(text)) - names.begin();
  return index < N ? std::optional(index) : std::nullopt;
}

std::optional<Algorithm> ParseAlgorithm(std::string_view text) {
  const std::optional<size_t> index = ParseChoice(text, kAlgorithms);
  return index ? std::optional(kForcedAlgorithms.at(*index)) : std::nullopt;
}

std::optional<int> ParseDevice(std::string_view text) {
  const std::string word = ParseWord(text);
  if (word == "auto") return kAutoDevice;
  if (word == "cpu") return kCpuDevice;
  return ParseInteger(word.substr(word.starts_with("cuda:") ? 5 : 0), 0, INT32_MAX);
}

std::optional<size_t> ParseLogLevel(std::string_view text) {
  if (const std::optional<bool> on = ParseBool(text))
    return ParseChoice(*on ? "info" : "off", kLogLevels);
  return ParseChoice(ParseWord(text) == "warning" ? "warn" : text, kLogLevels);
}

std::string Show(bool value) { return value ? "true" : "false"; }

template <typename Number>
std::string Show(const std::optional<Number>& value) {
  return value ? std::to_string(*value) : "auto";
}

struct Option {
  std::string_view name;
  const char* expected;
  bool (*parse)(Settings&, std::string_view);  // May spoil its field when it fails.
  std::string (*show)(const Settings&);        // Null where ranks may differ.
};

template <bool Settings::* kField>
constexpr Option Switch(std::string_view name, bool agreed) {
  Option option = {
      name, "true or false",
      [](Settings& s, std::string_view text) { return Assign(s.*kField, ParseBool(text)); },
      nullptr};
  if (agreed) option.show = [](const Settings& s) { return Show(s.*kField); };
  return option;
}

template <std::optional<uint64_t> Settings::* kField>
constexpr Option SwitchPoint(std::string_view name) {
  return {name, "auto or a size such as 512K or 8MiB",
          [](Settings& s, std::string_view text) {
            return AssignOrAuto(s.*kField, text, ParseSize(text));
          },
          [](const Settings& s) { return Show(s.*kField); }};
}

template <std::string Settings::* kField>
constexpr Option Text(std::string_view name) {
  return {name, "any text",
          [](Settings& s, std::string_view text) {
            return Assign(s.*kField, std::optional(Trim(text)));
          },
          nullptr};
}

constexpr std::array kOptions = {
    Switch<&Settings::deterministic>("deterministic", true),
    Option{"backend", "auto, native or nccl",
           [](Settings& s, std::string_view text) {
             return Assign(s.backend, ParseChoice(text, kBackends));
           },
           [](const Settings& s) -> std::string {
             return kBackends.at(static_cast<size_t>(s.backend));
           }},
    Option{"algorithm", "auto, one_shot, two_shot, chunked or two_level",
           [](Settings& s, std::string_view text) {
             return AssignOrAuto(s.algorithm, text, ParseAlgorithm(text));
           },
           [](const Settings& s) -> std::string {
             if (!s.algorithm) return "auto";
             return kAlgorithms.at(std::ranges::find(kForcedAlgorithms, *s.algorithm) -
                                   kForcedAlgorithms.begin());
           }},
    Option{"workspace_size", "a size from 1MiB to 1024GiB",
           [](Settings& s, std::string_view text) {
             return Assign(s.workspace_size,
                           Within(ParseSize(text), uint64_t{1} << 20, uint64_t{1} << 40));
           },
           [](const Settings& s) { return std::to_string(s.workspace_size); }},
    Option{"workspace_memory", "auto, device or host",
           [](Settings& s, std::string_view text) {
             return Assign(s.workspace_memory, ParseChoice(text, kWorkspaceMemories));
           },
           [](const Settings& s) -> std::string {
             return kWorkspaceMemories.at(static_cast<size_t>(s.workspace_memory));
           }},
    SwitchPoint<&Settings::one_shot_max_size>("one_shot_max_size"),
    SwitchPoint<&Settings::two_shot_max_size>("two_shot_max_size"),
    SwitchPoint<&Settings::native_max_size>("native_max_size"),
    SwitchPoint<&Settings::two_level_min_size>("two_level_min_size"),
    SwitchPoint<&Settings::two_level_max_size>("two_level_max_size"),
    Option{"max_blocks", "auto or a number from 1 to 1024",
           [](Settings& s, std::string_view text) {
             return AssignOrAuto(s.max_blocks, text, ParseInteger(text, 1, 1024));
           },
           [](const Settings& s) { return Show(s.max_blocks); }},
    Switch<&Settings::nccl_check_calls>("nccl_check_calls", true),
    Switch<&Settings::quorum>("quorum", true),
    Option{"device", "auto, cpu, or a CUDA device such as 0 or cuda:0",
           [](Settings& s, std::string_view text) { return Assign(s.device, ParseDevice(text)); },
           nullptr},
    Option{"timeout", "a time such as 30, 30s or 500ms, above zero and at most a year",
           [](Settings& s, std::string_view text) {
             return Assign(s.timeout, Within(ParseDuration(text), std::chrono::nanoseconds(1),
                                             std::chrono::years(1)));
           },
           nullptr},
    Switch<&Settings::dependent_launch>("dependent_launch", false),
    Switch<&Settings::order_graphs>("order_graphs", false),
    Text<&Settings::token>("token"),
    Text<&Settings::listen_address>("listen_address"),
    Option{"join_port", "auto or a port from 1 to 65535",
           [](Settings& s, std::string_view text) {
             return AssignOrAuto(s.join_port, text, ParseInteger(text, 1, UINT16_MAX));
           },
           nullptr},
    Text<&Settings::host_id>("host_id"),
    Text<&Settings::nccl_library>("nccl_library"),
    Text<&Settings::ucx_library>("ucx_library"),
    Option{"log", "off, error, warn, info or debug",
           [](Settings& s, std::string_view text) { return Assign(s.log, ParseLogLevel(text)); },
           nullptr},
    Option{"testing.first_epoch", "a 32-bit number",
           [](Settings& s, std::string_view text) {
             return Assign(s.testing.first_epoch, Within(ParseInteger(text), 0, UINT32_MAX));
           },
           [](const Settings& s) { return std::to_string(s.testing.first_epoch); }},
    Option{"testing.fail_peer_check", "true or false",
           [](Settings& s, std::string_view text) {
             return Assign(s.testing.fail_peer_check, ParseBool(text));
           },
           nullptr},
    Option{"testing.fail_host_check", "true or false",
           [](Settings& s, std::string_view text) {
             return Assign(s.testing.fail_host_check, ParseBool(text));
           },
           nullptr},
    Option{"testing.max_regions", "auto or a number",
           [](Settings& s, std::string_view text) {
             return AssignOrAuto(s.testing.max_regions, text, ParseInteger(text, 0, INT32_MAX));
           },
           nullptr},
};

Error BadValue(const std::string& source, std::string_view value, const Option& option) {
  return {ErrorCode::kInvalidArgument,
          source + " cannot be \"" + std::string(value) + "\"; it takes " + option.expected};
}

const Option& FindOption(std::string_view name) {
  const std::string word = ParseWord(name);
  std::string known;
  for (const Option& option : kOptions) {
    if (option.name == word) return option;
    if (!option.name.starts_with(kTestingPrefix))
      known.append(known.empty() ? "" : ", ").append(option.name);
  }
  throw Error(ErrorCode::kInvalidArgument,
              "there is no option \"" + std::string(name) + "\"; the options are " + known);
}

std::optional<Error> ApplyVariable(const Option& option, Settings& settings) {
  std::string variable = "ALLFOLD_";
  for (const char letter : option.name) {
    variable += letter == '_' ? letter : static_cast<char>(letter - 'a' + 'A');
  }
  const std::string value = ReadVariable(variable);
  if (value.empty() || option.parse(settings, value)) return std::nullopt;
  return BadValue("the environment variable " + variable, value, option);
}

}  // namespace

void Options::Set(std::string_view name, std::string_view value) {
  const Option& option = FindOption(name);
  const std::string key(option.name);
  Settings trial;
  if (!option.parse(trial, value)) throw BadValue("the option " + key, value, option);
  values_[key] = value;
}

void Options::SetDevice(int device) {
  if (device == kAutoDevice) {
    values_.erase("device");
  } else {
    Set("device", device == kCpuDevice ? "cpu" : std::to_string(device));
  }
}

void Options::SetLogSink(std::function<void(LogLevel, const char*)> sink) {
  log_sink_ = std::move(sink);
}

void Options::SetInterrupt(std::function<bool()> interrupted) {
  interrupted_ = std::move(interrupted);
}

Options::Resolved Options::Resolve(const Settings* parent) const {
  Resolved resolved = {parent != nullptr ? *parent : Settings(), std::nullopt};
  Settings& settings = resolved.settings;
  if (interrupted_) settings.interrupted = interrupted_;
  if (log_sink_) {
    if (!settings.log_sink && settings.log == LogLevel::kOff) settings.log = LogLevel::kInfo;
    settings.log_sink = log_sink_;
  }
  for (const Option& option : kOptions) {
    if (const auto found = values_.find(option.name); found != values_.end()) {
      option.parse(settings, found->second);
    } else if (parent == nullptr && !option.name.starts_with(kTestingPrefix)) {
      std::optional<Error> error = ApplyVariable(option, settings);
      if (!resolved.error) resolved.error = std::move(error);
    }
  }
  if (parent != nullptr) settings.device = parent->device;
  return resolved;
}

std::string AgreedOptions(const Settings& settings) {
  std::string lines = settings.device == kCpuDevice ? "device=cpu\n" : "device=cuda\n";
  for (const Option& option : kOptions) {
    if (option.show != nullptr)
      lines.append(option.name).append("=" + option.show(settings) + "\n");
  }
  return lines;
}

}  // namespace allfold
