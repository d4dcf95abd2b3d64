#ifndef ALLFOLD_CORE_BACKENDS_HOST_COLLECTIVES_H_
#define ALLFOLD_CORE_BACKENDS_HOST_COLLECTIVES_H_

#include "core/backends/host/exchange.h"
#include "core/call/call.h"
#include "kernels/host/kernels.h"

namespace allfold::host {

// Runs a call of any size as rounds of `exchange`. If it throws, the outputs are incomplete.
void RunCollective(Exchange& exchange, Isa isa, const Call& call, Algorithm algorithm);

}  // namespace allfold::host

#endif  // ALLFOLD_CORE_BACKENDS_HOST_COLLECTIVES_H_
