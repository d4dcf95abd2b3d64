// Standard error, which may be closed or lead to a pipe that nobody reads any more.
#ifndef ALLFOLD_CORE_BASE_STANDARD_ERROR_H_
#define ALLFOLD_CORE_BASE_STANDARD_ERROR_H_

#include <string>

namespace allfold {

// What cannot be written is lost, and raises no SIGPIPE.
void WriteToStandardError(const std::string& text);

}  // namespace allfold

#endif  // ALLFOLD_CORE_BASE_STANDARD_ERROR_H_
