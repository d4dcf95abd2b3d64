#include "core/error.h"

#include <cerrno>
#include <system_error>

namespace allfold {

Error SystemError(const std::string& doing, int error_number) {
  return {error_number == ENOMEM ? ErrorCode::kOutOfMemory : ErrorCode::kSystem,
          doing + ": " + std::generic_category().message(error_number)};
}

}  // namespace allfold
