#include "bench/gpu/engines/peers.h"

namespace allfold::bench {
namespace {

bool Compiled(const Case& what) {
  return what.on_gpu() && (what.ranks == 2 || what.ranks == 4 || what.ranks == 8);
}

bool Plain(const Case& what) { return Compiled(what) && what.operation == Operation::kAllReduce; }

}  // namespace

std::vector<Entry> EngineEntries() {
  return {
      {"vllm", Plain, MakeVllm},
      {"trtllm", Compiled, MakeTrtllm},
      {"sglang", Plain, MakeSglang},
  };
}

}  // namespace allfold::bench
