// Makes the communicators that the benchmarks time.
#ifndef ALLFOLD_BENCH_JOIN_H_
#define ALLFOLD_BENCH_JOIN_H_

#include <allfold.h>

#include <memory>

#include "bench/case.h"
#include "bench/flags.h"

namespace allfold::bench {

struct FreeComm {
  void operator()(allfold_comm* comm) const { allfold_comm_free(comm); }
};
using Comm = std::unique_ptr<allfold_comm, FreeComm>;

// Everything but the length of the timeout is as shipped, unless `tuning` says otherwise.
inline Comm Join(const allfold_unique_id& id, int rank, int ranks, int device, const char* timeout,
                 const Tuning& tuning) {
  allfold_config* config = nullptr;
  Check(allfold_config_new(&config));
  const std::unique_ptr<allfold_config, void (*)(allfold_config*)> owner(config,
                                                                         allfold_config_free);
  Check(allfold_config_set_device(config, device));
  Check(allfold_config_set_option(config, "timeout", timeout));
  for (const auto& [name, value] : tuning.options) {
    Check(allfold_config_set_option(config, name.c_str(), value.c_str()));
  }
  allfold_comm* comm = nullptr;
  Check(allfold_comm_new(&id, rank, ranks, config, &comm));
  return Comm(comm);
}

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_JOIN_H_
