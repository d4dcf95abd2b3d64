// The C API with RAII owners and exceptions.
#ifndef ALLFOLD_CLI_API_H_
#define ALLFOLD_CLI_API_H_

#include <allfold.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

namespace allfold::cli {

class LibraryError : public std::runtime_error {
 public:
  LibraryError(allfold_error_code code, const char* message)
      : std::runtime_error(message), code_(code) {}

  allfold_error_code code() const { return code_; }

 private:
  allfold_error_code code_;
};

// Flags that make no sense.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <auto kFree>
struct Freer {
  void operator()(auto* object) const { kFree(object); }
};
using Buffer = std::unique_ptr<allfold_buffer, Freer<allfold_buffer_free>>;
using Comm = std::unique_ptr<allfold_comm, Freer<allfold_comm_free>>;
using Config = std::unique_ptr<allfold_config, Freer<allfold_config_free>>;
using Graph = std::unique_ptr<allfold_graph, Freer<allfold_graph_free>>;
using Report = std::unique_ptr<allfold_report, Freer<allfold_report_free>>;
using Stream = std::unique_ptr<allfold_stream, Freer<allfold_stream_free>>;

// Takes ownership of `error`, and throws LibraryError unless it is null.
void Check(allfold_error* error);

// Calls a function whose last argument receives a new object.
template <typename Owner>
Owner Make(auto function, auto... arguments) {
  typename Owner::pointer object = nullptr;
  Check(function(arguments..., &object));
  return Owner(object);
}

// Returns once the stream is idle and its results are good. It polls, since a sleeping thread
// would add its wake-up to a timing.
void Wait(const allfold_comm* comm, uintptr_t stream);

allfold_route AllReduceRoute(const allfold_comm* comm, uint64_t count, allfold_dtype dtype);

// Such as "cuda/one_shot".
std::string RouteName(const allfold_route& route);

// The loaded library's version, such as "1.0.0".
std::string LibraryVersion();

}  // namespace allfold::cli

#endif  // ALLFOLD_CLI_API_H_
