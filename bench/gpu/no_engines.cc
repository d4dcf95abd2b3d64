// For a build without the engines' wheels.
#include "bench/gpu/contender.h"

namespace allfold::bench {

std::vector<Entry> EngineEntries() { return {}; }

}  // namespace allfold::bench
