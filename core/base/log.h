// Log lines, which go to standard error or to the caller's sink, and only when asked for.
#ifndef ALLFOLD_CORE_BASE_LOG_H_
#define ALLFOLD_CORE_BASE_LOG_H_

#include <cstdint>
#include <functional>
#include <string>

#include "core/base/parse.h"
#include "core/base/standard_error.h"

namespace allfold {

enum class LogLevel : uint8_t { kOff, kError, kWarn, kInfo, kDebug };

struct LogSettings {
  LogLevel log = LogLevel::kOff;
  std::function<void(LogLevel, const char*)> log_sink;  // Standard error when empty.
};

inline void Log(const LogSettings& settings, int rank, LogLevel level, const std::string& message) {
  if (level > settings.log) return;
  const std::string line = "rank " + std::to_string(rank) + ": " + PlainText(message, SIZE_MAX);
  if (settings.log_sink) {
    settings.log_sink(level, line.c_str());
  } else {
    WriteToStandardError("allfold: " + line + "\n");
  }
}

}  // namespace allfold

#endif  // ALLFOLD_CORE_BASE_LOG_H_
