#include "core/base/standard_descriptors.h"

#include <fcntl.h>
#include <unistd.h>

namespace allfold {

void ReserveStandardDescriptors() {
  for (int standard = STDIN_FILENO; standard <= STDERR_FILENO; ++standard) {
    if (fcntl(standard, F_GETFD) >= 0) continue;
    // This takes the lowest free number. Unlike dup2, it replaces nothing that another thread has
    // just put there.
    int placeholder = open("/dev/null", O_PATH | O_CLOEXEC);
    if (placeholder < 0) placeholder = open("/", O_PATH | O_CLOEXEC);  // A root without /dev.
    if (placeholder > STDERR_FILENO) close(placeholder);
  }
}

}  // namespace allfold
