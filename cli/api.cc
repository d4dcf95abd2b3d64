#include "cli/api.h"

#include <thread>

namespace allfold::cli {

void Check(allfold_error* error) {
  if (error == nullptr) return;
  const std::unique_ptr<allfold_error, Freer<allfold_error_free>> owner(error);
  throw LibraryError(allfold_error_get_code(error), allfold_error_get_message(error));
}

void Wait(const allfold_comm* comm, uintptr_t stream) {
  while (true) {
    bool done = false;
    Check(allfold_comm_wait(comm, stream, /*timeout_ms=*/0, &done));
    if (done) return;
    std::this_thread::yield();
  }
}

allfold_route AllReduceRoute(const allfold_comm* comm, uint64_t count, allfold_dtype dtype) {
  allfold_route route{};
  Check(allfold_comm_get_route(comm, ALLFOLD_COLLECTIVE_ALL_REDUCE, count, dtype, &route));
  return route;
}

std::string RouteName(const allfold_route& route) {
  return std::string(allfold_backend_get_name(route.backend)) + "/" +
         allfold_algorithm_get_name(route.algorithm);
}

std::string LibraryVersion() {
  const uint32_t version = allfold_version();
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100);
}

}  // namespace allfold::cli
