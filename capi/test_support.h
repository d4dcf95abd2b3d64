// GoogleTest assertions on what the C API returns.
#ifndef ALLFOLD_CAPI_TEST_SUPPORT_H_
#define ALLFOLD_CAPI_TEST_SUPPORT_H_

#include <allfold.h>
#include <gtest/gtest.h>

#include <string>

#include "client/api.h"

namespace allfold::capi {

using client::Comm, client::NewId;

// These take the error over.
inline testing::AssertionResult Fails(allfold_error* error, allfold_error_code code,
                                      const std::string& text) {
  const client::Outcome outcome(error);
  return testing::AssertionResult(outcome.code == code &&
                                  outcome.message.find(text) != std::string::npos)
         << outcome.Describe();
}

inline testing::AssertionResult Ok(allfold_error* error) {
  return Fails(error, ALLFOLD_ERROR_CODE_OK, "");
}

inline testing::AssertionResult Refused(allfold_error* error, const std::string& text) {
  return Fails(error, ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, text);
}

inline allfold_error* Join(const allfold_unique_id& id, int rank, int world_size, int device,
                           Comm& comm) {
  const client::Config config = client::NewConfig({{"timeout", "30s"}}, device);
  allfold_comm* joined = nullptr;
  allfold_error* error = allfold_comm_new(&id, rank, world_size, config.get(), &joined);
  comm.reset(joined);
  return error;
}

}  // namespace allfold::capi

#endif  // ALLFOLD_CAPI_TEST_SUPPORT_H_
