// The version, names, configurations and unique IDs.
#include <algorithm>

#include "capi/boundary.h"
#include "core/bootstrap/join.h"
#include "core/routing/routing.h"

using allfold::capi::Guard;
using allfold::capi::NotNull;

static_assert(allfold::kCpuDevice == ALLFOLD_DEVICE_CPU &&
              allfold::kAutoDevice == ALLFOLD_DEVICE_AUTO);
static_assert(static_cast<int>(allfold::LogLevel::kDebug) == ALLFOLD_LOG_LEVEL_DEBUG);
static_assert(sizeof(allfold::bootstrap::UniqueId) == ALLFOLD_UNIQUE_ID_SIZE);

// NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
constexpr auto kNoType = static_cast<allfold_dtype>(-1);

uint32_t allfold_version() { return ALLFOLD_VERSION; }

size_t allfold_dtype_get_size(allfold_dtype dtype) {
  allfold::Shape shape;
  return allfold::SetType(dtype, shape) ? allfold::SizeOf(shape.dtype) : 0;
}

allfold_dtype allfold_dtype_opaque(const char* name) {
  return name != nullptr ? static_cast<allfold_dtype>(allfold::OpaqueType(name)) : kNoType;
}

allfold_dtype allfold_dtype_with_shape(allfold_dtype dtype, const uint64_t* shape,
                                       size_t dimensions) {
  if (shape == nullptr && dimensions != 0) return kNoType;
  return static_cast<allfold_dtype>(allfold::WithDimensions(dtype, {shape, dimensions}));
}

const char* allfold_backend_get_name(allfold_backend backend) {
  return allfold::BackendName(backend);
}

const char* allfold_algorithm_get_name(allfold_algorithm algorithm) {
  return allfold::AlgorithmName(algorithm);
}

allfold_error* allfold_config_new(allfold_config** config) {
  return Guard([&] {
    NotNull(config, "config");
    *config = new allfold_config();
  });
}

allfold_error* allfold_config_set_device(allfold_config* config, int32_t device) {
  return Guard([&] { NotNull(config, "config")->options.SetDevice(device); });
}

allfold_error* allfold_config_set_option(allfold_config* config, const char* name,
                                         const char* value) {
  return Guard([&] {
    NotNull(config, "config")->options.Set(NotNull(name, "name"), NotNull(value, "value"));
  });
}

allfold_error* allfold_config_set_log_callback(allfold_config* config,
                                               allfold_log_callback callback, void* context) {
  return Guard([&] {
    allfold::Options& options = NotNull(config, "config")->options;
    options.SetLogSink(nullptr);
    if (callback == nullptr) return;
    options.SetLogSink([=](allfold::LogLevel level, const char* message) {
      callback(context, static_cast<allfold_log_level>(level), message);
    });
  });
}

allfold_error* allfold_config_set_interrupt_callback(allfold_config* config,
                                                     allfold_interrupt_callback callback,
                                                     void* context) {
  return Guard([&] {
    allfold::Options& options = NotNull(config, "config")->options;
    options.SetInterrupt(nullptr);
    if (callback != nullptr) options.SetInterrupt([=] { return callback(context); });
  });
}

void allfold_config_free(allfold_config* config) { delete config; }

allfold_error* allfold_unique_id_generate(const char* address, allfold_unique_id* id) {
  return Guard([&] {
    NotNull(id, "id");
    std::ranges::copy(allfold::bootstrap::GenerateUniqueId(address != nullptr ? address : ""),
                      id->bytes);
  });
}
