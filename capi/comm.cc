// A communicator's life: making it, watching it, changing its state and freeing it.
#include <bit>
#include <string>
#include <utility>

#include "capi/boundary.h"
#include "core/bootstrap/join.h"

using allfold::Communicator;
using allfold::Registrations;
using allfold::Settings;
using allfold::bootstrap::ChannelOptions;
using allfold::capi::Guard;
using allfold::capi::NotNull;
using allfold::capi::RefuseNull;
using allfold::capi::Unwrap;

namespace {

// Gives `make` the options, and hands its communicator, which may be null, to the caller.
template <typename Make>
allfold_error* New(const allfold_config* config, allfold_comm** comm, const char* name,
                   const Make& make) {
  return Guard([&] {
    NotNull(comm, name);
    Communicator::Pointer made = make(config != nullptr ? config->options : allfold::Options());
    *comm = made ? new allfold_comm{std::move(made)} : nullptr;
  });
}

allfold_error* Join(const allfold_config* config, allfold_comm** comm, bool by_launcher,
                    const Communicator::Connect& connect) {
  return New(config, comm, "comm", [&](const allfold::Options& options) {
    return Communicator::Join(options, by_launcher, connect);
  });
}

allfold::bootstrap::JoinOptions JoinOptionsOf(const Settings& settings) {
  return {.listen_address = settings.listen_address,
          .launcher_port = settings.join_port.value_or(0),
          .warn = [&settings](int rank, const std::string& message) {
            Log(settings, rank, allfold::LogLevel::kWarn, "still trying to join: " + message);
          }};
}

}  // namespace

allfold_error* allfold_comm_new(const allfold_unique_id* id, int32_t rank, int32_t world_size,
                                const allfold_config* config, allfold_comm** comm) {
  if (id == nullptr) return Guard([] { RefuseNull("id"); });
  return Join(config, comm, false, [=](const Settings& settings, const ChannelOptions& options) {
    return JoinById(std::bit_cast<allfold::bootstrap::UniqueId>(*id), rank, world_size, options,
                    JoinOptionsOf(settings));
  });
}

allfold_error* allfold_comm_new_from_address(const char* host, uint16_t port, int32_t rank,
                                             int32_t world_size, const allfold_config* config,
                                             allfold_comm** comm) {
  if (host == nullptr) return Guard([] { RefuseNull("host"); });
  return Join(config, comm, false, [=](const Settings& settings, const ChannelOptions& options) {
    return JoinByAddress(host, port, settings.token, rank, world_size, options,
                         JoinOptionsOf(settings));
  });
}

allfold_error* allfold_comm_new_from_env(const allfold_config* config, allfold_comm** comm) {
  return Join(config, comm, true, [](const Settings& settings, const ChannelOptions& options) {
    return JoinByLauncher(settings.token, options, JoinOptionsOf(settings));
  });
}

allfold_error* allfold_comm_new_group(allfold_comm* parent, const int32_t* ranks, size_t rank_count,
                                      const allfold_config* config, allfold_comm** group) {
  return New(config, group, "group", [&](const allfold::Options& options) {
    return Unwrap(parent, "parent").NewGroup(ranks, rank_count, options);
  });
}

allfold_error* allfold_comm_new_from_survivors(allfold_comm* failed, const allfold_config* config,
                                               allfold_comm** comm) {
  return New(config, comm, "comm", [&](const allfold::Options& options) {
    return Unwrap(failed, "failed").NewFromSurvivors(options);
  });
}

void allfold_comm_free(allfold_comm* comm) { delete comm; }

int32_t allfold_comm_get_rank(const allfold_comm* comm) {
  return comm != nullptr ? comm->communicator->rank() : ALLFOLD_RANK_NONE;
}

int32_t allfold_comm_get_world_size(const allfold_comm* comm) {
  return comm != nullptr ? comm->communicator->world_size() : 0;
}

int32_t allfold_comm_get_device(const allfold_comm* comm) {
  return comm != nullptr ? comm->communicator->device() : ALLFOLD_DEVICE_AUTO;
}

allfold_error* allfold_comm_get_parent_rank(const allfold_comm* comm, int32_t rank,
                                            int32_t* parent_rank) {
  return Guard(
      [&] { *NotNull(parent_rank, "parent_rank") = Unwrap(comm).lineage().ParentRank(rank); });
}

allfold_error* allfold_comm_translate_rank(const allfold_comm* comm, int32_t rank,
                                           const allfold_comm* other, int32_t* other_rank) {
  return Guard([&] {
    *NotNull(other_rank, "other_rank") =
        Unwrap(comm).lineage().Translate(rank, Unwrap(other, "other").lineage());
  });
}

allfold_error* allfold_comm_check(const allfold_comm* comm) {
  return Guard([&] { Unwrap(comm).Check(); });
}

allfold_error* allfold_comm_wait(const allfold_comm* comm, uintptr_t stream, int64_t timeout_ms,
                                 bool* done) {
  return Guard([&] {
    const Communicator& communicator = Unwrap(comm);
    NotNull(done, "done");
    *done = communicator.Wait(stream, timeout_ms);
  });
}

void allfold_comm_abort(allfold_comm* comm, const char* reason) {
  allfold_error_free(Guard([&] { Unwrap(comm).Abort(reason != nullptr ? reason : ""); }));
}

allfold_error* allfold_comm_shutdown(allfold_comm* comm) {
  return Guard([&] { Unwrap(comm).SetShutDown(true); });
}

allfold_error* allfold_comm_restart(allfold_comm* comm) {
  return Guard([&] { Unwrap(comm).SetShutDown(false); });
}

allfold_error* allfold_comm_shutdown_groups(allfold_comm* comm) {
  return Guard([&] { Unwrap(comm).SetGroupsShutDown(true); });
}

allfold_error* allfold_comm_restart_groups(allfold_comm* comm) {
  return Guard([&] { Unwrap(comm).SetGroupsShutDown(false); });
}

bool allfold_comm_is_shut_down(const allfold_comm* comm) {
  return comm != nullptr && comm->communicator->shut_down();
}

allfold_error* allfold_comm_begin_capture_scope(allfold_comm* comm) {
  return Guard([&] { Unwrap(comm).Change(&Registrations::BeginScope); });
}

allfold_error* allfold_comm_end_capture_scope(allfold_comm* comm) {
  return Guard([&] { Unwrap(comm).Change(&Registrations::EndScope); });
}

void allfold_comm_cancel_capture_scope(allfold_comm* comm) {
  // A failure here is the communicator's, so the next call reports it.
  allfold_error_free(Guard([&] { Unwrap(comm).Change(&Registrations::CancelScope); }));
}

allfold_error* allfold_comm_register_buffer(allfold_comm* comm, const void* data, size_t size) {
  return Guard([&] { Unwrap(comm).Change(&Registrations::Register, data, size); });
}

allfold_error* allfold_comm_unregister_buffer(allfold_comm* comm, const void* data) {
  return Guard([&] { Unwrap(comm).Change(&Registrations::Unregister, data); });
}

allfold_error* allfold_comm_clear_captures(allfold_comm* comm) {
  return Guard([&] { Unwrap(comm).Change(&Registrations::ClearScopes); });
}
