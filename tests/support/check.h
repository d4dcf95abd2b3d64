// Assertions for code that runs as a rank. The first one that fails ends the worker process at
// once, since cleaning up might wait for peers and hide the cause.
#ifndef ALLFOLD_TESTS_SUPPORT_CHECK_H_
#define ALLFOLD_TESTS_SUPPORT_CHECK_H_

#include <allfold.h>

#include <source_location>
#include <string>
#include <type_traits>

#include "client/api.h"

namespace allfold::multirank {

struct Board;
using client::Config, client::Options, client::Outcome;
using Where = std::source_location;

// Joins text and numbers.
template <typename... Parts>
std::string Text(const Parts&... parts) {
  std::string text;
  const auto append = [&text]<typename Part>(const Part& part) {
    if constexpr (std::is_arithmetic_v<Part> || std::is_enum_v<Part>) {
      text += std::to_string(part);
    } else {
      text += part;
    }
  };
  (append(parts), ...);
  return text;
}

// Says where this process's failures go, and which rank this thread is.
void ReportTo(Board& board);
void ActAs(int rank);

// Notes this rank's current step, for the report of a failure or a hang.
void Doing(const std::string& step);

[[noreturn]] void Fail(const std::string& message, Where where = Where::current());
void Require(bool condition, const std::string& expectation, Where where = Where::current());

void Must(const Outcome& outcome, Where where = Where::current());

// The message must contain `words`.
void MustFail(const Outcome& outcome, allfold_error_code code, const std::string& words = "",
              Where where = Where::current());

// The error must name `culprit`, as its rank and in its message.
void MustBlame(const Outcome& outcome, allfold_error_code code, int culprit,
               Where where = Where::current());

}  // namespace allfold::multirank

#endif  // ALLFOLD_TESTS_SUPPORT_CHECK_H_
