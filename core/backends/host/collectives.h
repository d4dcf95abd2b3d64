#ifndef ALLFOLD_CORE_BACKENDS_HOST_COLLECTIVES_H_
#define ALLFOLD_CORE_BACKENDS_HOST_COLLECTIVES_H_

#include "core/backends/host/exchange.h"
#include "core/backends/host/windows.h"
#include "core/call/call.h"
#include "kernels/host/kernels.h"

namespace allfold::host {

// Runs a call of any size as rounds of `exchange`. If it throws, the outputs are incomplete.
// Returns whether it read the peers' data in place. All ranks or none have `windows`.
bool RunCollective(Exchange& exchange, Isa isa, const Call& call, Algorithm algorithm,
                   const Windows* windows = nullptr);

}  // namespace allfold::host

#endif  // ALLFOLD_CORE_BACKENDS_HOST_COLLECTIVES_H_
