#ifndef ALLFOLD_CORE_BASE_TEST_ERRORS_H_
#define ALLFOLD_CORE_BASE_TEST_ERRORS_H_

#include <gtest/gtest.h>

#include <functional>
#include <string_view>

#include "core/base/error.h"

namespace allfold {

// Whether `action` throws an error with this code, whose message holds `text`.
inline testing::AssertionResult Throws(ErrorCode code, std::string_view text,
                                       const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    return testing::AssertionResult(error.code() == code &&
                                    message.find(text) != std::string_view::npos)
           << "code " << static_cast<int>(error.code()) << ": " << message;
  }
  return testing::AssertionFailure() << "no error";
}

}  // namespace allfold

#endif  // ALLFOLD_CORE_BASE_TEST_ERRORS_H_
