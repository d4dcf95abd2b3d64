// The part of NCCL's interface that allfold uses, declared here so that building needs no nccl.h.
// All of it is in NCCL 2.19, and library_test.cc compares it with the header.
#ifndef ALLFOLD_CORE_BACKENDS_NCCL_API_H_
#define ALLFOLD_CORE_BACKENDS_NCCL_API_H_

#include <array>
#include <cstddef>

struct CUstream_st;

namespace allfold::nccl {

inline constexpr int kMinVersion = 21900;  // major * 10000 + minor * 100 + patch

using Result = int;
inline constexpr Result kSuccess = 0;
inline constexpr Result kRemoteError = 6;
inline constexpr Result kInProgress = 7;

struct OpaqueComm;
using Comm = OpaqueComm*;
using Stream = CUstream_st*;

struct UniqueId {
  std::array<char, 128> bytes{};
};

// Types and operators are passed as the numbers of DType and ReduceOp.
struct Api {
  Result (*get_version)(int* version);
  const char* (*get_error_string)(Result result);
  const char* (*get_last_error)(Comm comm);
  Result (*get_unique_id)(UniqueId* id);
  Result (*comm_init_rank)(Comm* comm, int size, UniqueId id, int rank);
  Result (*comm_get_async_error)(Comm comm, Result* state);
  Result (*comm_abort)(Comm comm);
  Result (*comm_destroy)(Comm comm);
  Result (*group_start)();
  Result (*group_end)();
  Result (*all_reduce)(const void* input, void* output, size_t count, int dtype, int op, Comm comm,
                       Stream stream);
  Result (*reduce)(const void* input, void* output, size_t count, int dtype, int op, int root,
                   Comm comm, Stream stream);
  Result (*reduce_scatter)(const void* input, void* output, size_t count, int dtype, int op,
                           Comm comm, Stream stream);
  Result (*all_gather)(const void* input, void* output, size_t count, int dtype, Comm comm,
                       Stream stream);
  Result (*broadcast)(const void* input, void* output, size_t count, int dtype, int root, Comm comm,
                      Stream stream);
  Result (*send)(const void* input, size_t count, int dtype, int peer, Comm comm, Stream stream);
  Result (*recv)(void* output, size_t count, int dtype, int peer, Comm comm, Stream stream);
};

}  // namespace allfold::nccl

#endif  // ALLFOLD_CORE_BACKENDS_NCCL_API_H_
