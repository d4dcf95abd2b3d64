// Starts the ranks of perf, doctor and tune, or joins those of a launcher.
#ifndef ALLFOLD_CLI_LAUNCH_H_
#define ALLFOLD_CLI_LAUNCH_H_

#include <cstdio>
#include <functional>

#include "cli/options.h"
#include "cli/rank.h"

namespace allfold::cli {

// Sets the environment that threads sharing a GPU need, where the user has not, if the ranks may
// turn out to be such threads. CUDA reads it once, so this comes before any call that starts CUDA.
void PrepareCuda(const RankOptions& options);

// False in all but one of a launcher's processes.
bool IsFirstProcess();

// Runs `body` on every rank, and returns the highest status that it gave in this process. To start
// processes, this one becomes `allfold run` with `options.arguments`, and the call does not return.
// If ranks share a GPU, a comment line on `notes` says so.
int RunOnRanks(const RankOptions& options, std::FILE* notes, const std::function<int(Rank&)>& body);

}  // namespace allfold::cli

#endif  // ALLFOLD_CLI_LAUNCH_H_
