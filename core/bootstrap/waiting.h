// How the control plane waits, and the errors with which a wait can end.
#ifndef ALLFOLD_CORE_BOOTSTRAP_WAITING_H_
#define ALLFOLD_CORE_BOOTSTRAP_WAITING_H_

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <string>

#include "core/bootstrap/channel.h"
#include "core/bootstrap/socket.h"

namespace allfold::bootstrap {

// How often a blocked caller looks for an interrupt.
inline constexpr std::chrono::milliseconds kSlice(25);

// Only rank 0 knows who is missing. It has this long to say so before it gets the blame itself.
inline constexpr std::chrono::seconds kGrace(2);

// Who asks for a short timeout wants a quick verdict, but a busy machine still needs a moment.
inline std::chrono::nanoseconds GraceFor(std::chrono::nanoseconds timeout) {
  return std::clamp<std::chrono::nanoseconds>(timeout, std::chrono::seconds(1), kGrace);
}

inline constexpr Clock::time_point kNever = Clock::time_point::max();

// Capped, so that it can be added to.
inline std::chrono::nanoseconds Capped(std::chrono::nanoseconds span) {
  return std::clamp<std::chrono::nanoseconds>(span, {}, std::chrono::years(100));
}

// The limit for Poller::Wait.
inline std::chrono::milliseconds Until(Clock::time_point time) {
  if (time == kNever) return std::chrono::milliseconds(-1);
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::clamp<Clock::duration>(time - Clock::now(), {}, std::chrono::days(1)));
}

inline Clock::time_point DeadlineAfter(std::chrono::nanoseconds timeout) {
  return Clock::now() + Capped(timeout);
}

// How long a blocked caller may sleep. Hundreds of ranks that wake for nothing starve rank 0.
inline std::chrono::milliseconds SliceFor(const ChannelOptions& options) {
  return options.interrupted ? kSlice : 8 * kSlice;
}

// Throws if `rank` has a reason to stop waiting.
inline void CheckWait(const ChannelOptions& options, int rank) {
  options.health->Check();
  if (options.interrupted && options.interrupted()) throw InterruptedError(rank);
}

inline std::string RankName(int64_t rank) { return "rank " + std::to_string(rank); }

inline Error LostError(int rank) {
  return {ErrorCode::kPeerLost,
          RankName(rank) +
              " was lost: it died, exited without freeing its communicator, or its machine can no "
              "longer be reached; look at its log",
          rank};
}

inline Error LeftError(int rank, const std::string& needed_for) {
  return {ErrorCode::kPeerLost,
          RankName(rank) + " left early: it freed its communicator without taking part in " +
              needed_for + "; every rank must make the same calls",
          rank};
}

inline Error MalformedError(int rank) {
  return {ErrorCode::kMismatch,
          RankName(rank) + " sent a malformed message; every rank must run the same allfold", rank};
}

inline Error Annotated(const Error& error, const std::string& note) {
  return {error.code(), std::string(error.what()) + " (" + note + ")", error.rank()};
}

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_WAITING_H_
