#ifndef ALLFOLD_CAPI_COMM_H_
#define ALLFOLD_CAPI_COMM_H_

#include "capi/boundary.h"
#include "core/comm/communicator.h"

struct allfold_comm {
  allfold::Communicator::Pointer communicator;
};

namespace allfold::capi {

inline Communicator& Unwrap(const allfold_comm* comm, const char* name = "comm") {
  return *NotNull(comm, name)->communicator;
}

}  // namespace allfold::capi

#endif  // ALLFOLD_CAPI_COMM_H_
