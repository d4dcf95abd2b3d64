// The one exception type of the library. The C API turns it into an allfold_error.
#ifndef ALLFOLD_CORE_BASE_ERROR_H_
#define ALLFOLD_CORE_BASE_ERROR_H_

#include <chrono>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace allfold {

// The numbers are those of the C API.
enum class ErrorCode : uint8_t {
  kInvalidArgument = 1,
  kInvalidState,
  kUnsupported,
  kTimeout,
  kPeerLost,
  kAborted,
  kMismatch,
  kNetwork,
  kAuthentication,
  kOutOfMemory,
  kSystem,
  kCuda,
  kNccl,
  kInternal,
};

inline constexpr int kNoRank = -1;

// The message names the cause, the rank and the remedy. It may be shown on any rank, so it calls
// ranks by number and never "this rank". Whatever it quotes, it is kept as PlainText.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, int rank = kNoRank);

  ErrorCode code() const { return code_; }
  int rank() const { return rank_; }

 private:
  ErrorCode code_;
  int rank_;
};

// The error for a system call that failed with `error_number` while `doing` something.
Error SystemError(const std::string& doing, int error_number);

// The ways in which any wait can end, in the same words everywhere.
Error TimeoutError(int rank, int missing_peer, std::chrono::nanoseconds timeout);
Error InterruptedError(int rank);

// An error that `rank` met, worded so that it can be shown on any rank.
Error Blame(int rank, const Error& error);

}  // namespace allfold

#endif  // ALLFOLD_CORE_BASE_ERROR_H_
