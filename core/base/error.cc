#include "core/base/error.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "core/base/parse.h"

namespace allfold {

Error::Error(ErrorCode code, const std::string& message, int rank)
    : std::runtime_error(PlainText(message, SIZE_MAX)), code_(code), rank_(rank) {}

Error SystemError(const std::string& doing, int error_number) {
  return {error_number == ENOMEM ? ErrorCode::kOutOfMemory : ErrorCode::kSystem,
          doing + ": " + std::generic_category().message(error_number)};
}

Error TimeoutError(int rank, int missing_peer, std::chrono::nanoseconds timeout) {
  std::array<char, 32> seconds{};
  (void)std::snprintf(seconds.data(), seconds.size(), "%g",
                      std::chrono::duration<double>(timeout).count());
  return {ErrorCode::kTimeout,
          "rank " + std::to_string(missing_peer) + " did not arrive: rank " + std::to_string(rank) +
              " waited " + seconds.data() +
              " s for it; check that it is running and makes the same calls, or raise the timeout",
          missing_peer};
}

Error InterruptedError(int rank) {
  return {ErrorCode::kAborted, "rank " + std::to_string(rank) + " was interrupted", rank};
}

Error Blame(int rank, const Error& error) {
  if (error.rank() != kNoRank) return error;
  return {error.code(), "rank " + std::to_string(rank) + ": " + error.what(), rank};
}

}  // namespace allfold
