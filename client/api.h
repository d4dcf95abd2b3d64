// The C API with RAII owners and exceptions, for the project's own programs. It is not public, and
// calls nothing but what allfold.h declares.
#ifndef ALLFOLD_CLIENT_API_H_
#define ALLFOLD_CLIENT_API_H_

#include <allfold.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace allfold::client {

template <auto kFree>
struct Freer {
  void operator()(auto* object) const { kFree(object); }
};
template <typename T, auto kFree>
using Owner = std::unique_ptr<T, Freer<kFree>>;

using Buffer = Owner<allfold_buffer, allfold_buffer_free>;
using Comm = Owner<allfold_comm, allfold_comm_free>;
using Config = Owner<allfold_config, allfold_config_free>;
using Graph = Owner<allfold_graph, allfold_graph_free>;
using Report = Owner<allfold_report, allfold_report_free>;
using Stream = Owner<allfold_stream, allfold_stream_free>;
using Options = std::vector<std::pair<std::string, std::string>>;

// What a call returned, as a value.
struct Outcome {
  Outcome(allfold_error* error = nullptr)  // NOLINT(google-explicit-constructor): takes ownership.
      : code(allfold_error_get_code(error)),
        rank(allfold_error_get_rank(error)),
        message(allfold_error_get_message(error)) {
    allfold_error_free(error);
  }

  bool ok() const { return code == ALLFOLD_ERROR_CODE_OK; }
  std::string Describe() const {
    if (ok()) return "success";
    return "error " + std::to_string(code) + " of rank " + std::to_string(rank) + ": " + message;
  }

  allfold_error_code code;
  int rank;
  std::string message;
};

struct LibraryError : std::runtime_error {
  LibraryError(allfold_error_code code, const std::string& message)
      : std::runtime_error(message), code(code) {}

  allfold_error_code code;
};

// Takes ownership of `error`, and throws LibraryError unless it is null. The rest throw likewise.
inline void Check(allfold_error* error) {
  if (error == nullptr) return;
  const Outcome outcome(error);
  throw LibraryError(outcome.code, outcome.message);
}

// Calls a function whose last argument receives a value.
template <typename Value>
Value Get(auto function, auto... arguments) {
  Value value{};
  Check(function(arguments..., &value));
  return value;
}

// Calls a function whose last argument receives a new object.
template <typename Object>
Object Make(auto function, auto... arguments) {
  return Object(Get<typename Object::pointer>(function, arguments...));
}

inline allfold_unique_id NewId(const char* address = nullptr) {
  return Get<allfold_unique_id>(allfold_unique_id_generate, address);
}

// Of two options with one name, the later counts.
inline Config NewConfig(const Options& options, int device = ALLFOLD_DEVICE_AUTO) {
  auto config = Make<Config>(allfold_config_new);
  Check(allfold_config_set_device(config.get(), device));
  for (const auto& [name, value] : options) {
    Check(allfold_config_set_option(config.get(), name.c_str(), value.c_str()));
  }
  return config;
}

inline Comm Join(const allfold_unique_id& id, int rank, int world_size, const Config& config) {
  return Make<Comm>(allfold_comm_new, &id, rank, world_size, config.get());
}

inline allfold_route RouteOf(const allfold_comm* comm, uint64_t count, allfold_dtype dtype,
                             allfold_collective collective = ALLFOLD_COLLECTIVE_ALL_REDUCE) {
  return Get<allfold_route>(allfold_comm_get_route, comm, collective, count, dtype);
}

}  // namespace allfold::client

#endif  // ALLFOLD_CLIENT_API_H_
