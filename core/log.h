#ifndef ALLFOLD_CORE_LOG_H_
#define ALLFOLD_CORE_LOG_H_

#include <cstdio>
#include <string>

#include "core/settings.h"

namespace allfold {

inline void Log(const Settings& settings, int rank, LogLevel level, const std::string& message) {
  if (level > settings.log) return;
  const std::string line = "rank " + std::to_string(rank) + ": " + message;
  if (settings.log_sink) {
    settings.log_sink(level, line.c_str());
  } else {
    (void)std::fprintf(stderr, "allfold: %s\n", line.c_str());
  }
}

}  // namespace allfold

#endif  // ALLFOLD_CORE_LOG_H_
