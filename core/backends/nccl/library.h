// Finds NCCL at run time.
#ifndef ALLFOLD_CORE_BACKENDS_NCCL_LIBRARY_H_
#define ALLFOLD_CORE_BACKENDS_NCCL_LIBRARY_H_

#include <string>

#include "core/backends/nccl/api.h"

namespace allfold::nccl {

struct Library {
  int version = 0;      // 0 where there is none, or it is too old.
  std::string path;     // The file that was found, usable or not.
  std::string problem;  // Where `version` is 0: why, and what to install.
  Api api{};            // Otherwise: its functions, valid until the process ends.
};

// Takes the copy that the process has already, else the file `path_setting` if that is not empty,
// else the one that the dynamic linker finds. Thread-safe. Only tests pass `soname`.
Library Probe(const std::string& path_setting, const std::string& soname = "libnccl.so.2");

// From 2.28, NCCL spins without looking at its abort flag while it registers a captured call's
// buffers with an NVLink switch, so a dead peer would hang the capture. For those versions this
// sets NCCL_GRAPH_REGISTER=0, which is the only way to turn that off, unless the user has set it.
void KeepCapturesAbortable(int version);

// Such as "2.28.3".
std::string VersionText(int version);

}  // namespace allfold::nccl

#endif  // ALLFOLD_CORE_BACKENDS_NCCL_LIBRARY_H_
