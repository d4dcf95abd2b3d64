// For a build without the FlashInfer wheel.
#include "bench/gpu/contender.h"

namespace allfold::bench {

std::vector<Entry> FlashInferEntries() { return {}; }

}  // namespace allfold::bench
