#ifndef ALLFOLD_CAPI_TEST_SUPPORT_H_
#define ALLFOLD_CAPI_TEST_SUPPORT_H_

#include <allfold.h>
#include <gtest/gtest.h>

#include <memory>
#include <string>

namespace allfold::capi {

struct FreeComm {
  void operator()(allfold_comm* comm) const { allfold_comm_free(comm); }
};
using Comm = std::unique_ptr<allfold_comm, FreeComm>;

// These take the error over.
inline testing::AssertionResult Fails(allfold_error* error, allfold_error_code code,
                                      const std::string& text) {
  const std::string message = allfold_error_get_message(error);
  const allfold_error_code actual = allfold_error_get_code(error);
  allfold_error_free(error);
  return testing::AssertionResult(actual == code && message.find(text) != std::string::npos)
         << "code " << actual << ": " << message;
}

inline testing::AssertionResult Ok(allfold_error* error) {
  return Fails(error, ALLFOLD_ERROR_CODE_OK, "");
}

inline testing::AssertionResult Refused(allfold_error* error, const std::string& text) {
  return Fails(error, ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, text);
}

inline allfold_unique_id NewId() {
  allfold_unique_id id{};
  EXPECT_TRUE(Ok(allfold_unique_id_generate(nullptr, &id)));
  return id;
}

inline allfold_error* Join(const allfold_unique_id& id, int rank, int world_size, int device,
                           Comm& comm) {
  allfold_config* config = nullptr;
  EXPECT_TRUE(Ok(allfold_config_new(&config)));
  EXPECT_TRUE(Ok(allfold_config_set_device(config, device)));
  EXPECT_TRUE(Ok(allfold_config_set_option(config, "timeout", "30s")));
  allfold_comm* joined = nullptr;
  allfold_error* error = allfold_comm_new(&id, rank, world_size, config, &joined);
  allfold_config_free(config);
  comm.reset(joined);
  return error;
}

}  // namespace allfold::capi

#endif  // ALLFOLD_CAPI_TEST_SUPPORT_H_
