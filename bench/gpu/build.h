// One build of liballfold.so.1, so that several can be timed in one process. It uses only functions
// that the first release has.
#ifndef ALLFOLD_BENCH_GPU_BUILD_H_
#define ALLFOLD_BENCH_GPU_BUILD_H_

#include <allfold.h>

#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>

#include "bench/library.h"
#include "client/api.h"

namespace allfold::bench {

// Objects and errors must go back to the build that made them.
class Build {
  Library library_;  // Before the functions, which are found in it.

 public:
  using Comm = std::shared_ptr<allfold_comm>;

  // An empty `path` is the build that the program is linked with. Deep binding keeps another one's
  // calls to its own exports from reaching that.
  explicit Build(const std::string& path)
      : library_(path.empty() ? "liballfold.so.1" : std::filesystem::absolute(path).string(),
                 RTLD_LOCAL | RTLD_DEEPBIND) {}

  void Check(allfold_error* error) const {
    if (error == nullptr) return;
    const std::string message = error_get_message(error);
    error_free(error);
    throw std::runtime_error(message);
  }

  allfold_unique_id NewId() const {
    allfold_unique_id id;
    Check(unique_id_generate(nullptr, &id));
    return id;
  }

  // Throws for an option that this build does not take. The timeout is below the limit of the
  // suite's watchdog, so that allfold gets to name the cause.
  std::shared_ptr<allfold_config> Configure(const client::Options& options) const {
    allfold_config* config = nullptr;
    Check(config_new(&config));
    std::shared_ptr<allfold_config> owner(config, config_free);
    Check(config_set_option(config, "timeout", "5s"));
    for (const auto& [name, value] : options) {
      Check(config_set_option(config, name.c_str(), value.c_str()));
    }
    return owner;
  }

  Comm Join(const allfold_unique_id& id, int rank, int ranks, int device,
            const client::Options& options) const {
    const auto config = Configure(options);
    Check(config_set_device(config.get(), device));
    allfold_comm* comm = nullptr;
    Check(comm_new(&id, rank, ranks, config.get(), &comm));
    return {comm, comm_free};
  }

  // NOLINTBEGIN(bugprone-macro-parentheses)
#define ALLFOLD_FIND(name) \
  decltype(allfold_##name)* name = library_.Find<decltype(allfold_##name)>("allfold_" #name)
  // NOLINTEND(bugprone-macro-parentheses)
  ALLFOLD_FIND(algorithm_get_name);
  ALLFOLD_FIND(comm_all_reduce);
  ALLFOLD_FIND(comm_all_reduce_rms_norm);
  ALLFOLD_FIND(comm_begin_capture_scope);
  ALLFOLD_FIND(comm_check);
  ALLFOLD_FIND(comm_clear_captures);
  ALLFOLD_FIND(comm_end_capture_scope);
  ALLFOLD_FIND(comm_free);
  ALLFOLD_FIND(comm_get_direct_calls);
  ALLFOLD_FIND(comm_get_route);
  ALLFOLD_FIND(comm_new);
  ALLFOLD_FIND(comm_register_buffer);
  ALLFOLD_FIND(config_free);
  ALLFOLD_FIND(config_new);
  ALLFOLD_FIND(config_set_device);
  ALLFOLD_FIND(config_set_option);
  ALLFOLD_FIND(error_free);
  ALLFOLD_FIND(error_get_message);
  ALLFOLD_FIND(unique_id_generate);
#undef ALLFOLD_FIND
};

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_GPU_BUILD_H_
