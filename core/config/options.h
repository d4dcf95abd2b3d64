// Turns options, a parent's settings and the environment into Settings.
#ifndef ALLFOLD_CORE_CONFIG_OPTIONS_H_
#define ALLFOLD_CORE_CONFIG_OPTIONS_H_

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "core/base/error.h"
#include "core/config/settings.h"

namespace allfold {

// What the user has set explicitly.
class Options {
 public:
  // Settings are complete even when a variable is wrong, so that the rank can still tell its peers.
  struct Resolved {
    Settings settings;
    std::optional<Error> error;
  };

  // These throw kInvalidArgument, and change nothing, for a wrong name or value.
  void Set(std::string_view name, std::string_view value);
  void SetDevice(int device);

  void SetLogSink(std::function<void(LogLevel, const char*)> sink);
  void SetInterrupt(std::function<bool()> interrupted);

  // What is not set here comes from `parent` if there is one, and else from the environment.
  Resolved Resolve(const Settings* parent) const;

 private:
  std::map<std::string, std::string, std::less<>> values_;
  std::function<void(LogLevel, const char*)> log_sink_;
  std::function<bool()> interrupted_;
};

// One line of "name=value" for each option that the ranks must agree on, in a fixed order.
std::string AgreedOptions(const Settings& settings);

}  // namespace allfold

#endif  // ALLFOLD_CORE_CONFIG_OPTIONS_H_
