// The subcommands. Each returns the process's exit status, or throws.
#ifndef ALLFOLD_CLI_COMMANDS_H_
#define ALLFOLD_CLI_COMMANDS_H_

#include "cli/options.h"

namespace allfold::cli {

int Execute(const PerfOptions& options);
int Execute(const RunOptions& options);
int Execute(const DoctorOptions& options);
int Execute(const TuneOptions& options);

}  // namespace allfold::cli

#endif  // ALLFOLD_CLI_COMMANDS_H_
