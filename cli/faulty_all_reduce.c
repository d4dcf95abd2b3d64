// Preloaded by a test in front of liballfold, to show that the command notices a faulty all-reduce.
// $FAULT names the fault, which only the last rank has. For CPU ranks.
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier): RTLD_NEXT
#include <allfold.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static bool has_fault(const allfold_comm* comm, const char* name) {
  const char* fault = getenv("FAULT");
  return fault != NULL && strcmp(fault, name) == 0 &&
         allfold_comm_get_rank(comm) == allfold_comm_get_world_size(comm) - 1;
}

__attribute__((visibility("default"))) allfold_error* allfold_comm_all_reduce(
    allfold_comm* comm, const void* input, uint64_t count, allfold_dtype dtype, allfold_op op,
    uintptr_t stream, void* output) {
  __typeof__(allfold_comm_all_reduce)* real = dlsym(RTLD_NEXT, "allfold_comm_all_reduce");
  if (has_fault(comm, "error")) return real(comm, NULL, count, dtype, op, stream, output);

  unsigned char* last = (unsigned char*)output + ((count - 1) * allfold_dtype_get_size(dtype));
  const unsigned char before = *last;
  allfold_error* error = real(comm, input, count, dtype, op, stream, output);
  if (has_fault(comm, "unwritten") && input != output) *last = before;
  if (has_fault(comm, "in_place") && input == output) *last ^= 1;
  if (has_fault(comm, "last_bit")) *last ^= 1;
  return error;
}
