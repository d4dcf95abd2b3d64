/* Strict C99 and POSIX: three forked ranks sum a vector on the CPU. */
#define _POSIX_C_SOURCE 200809L

#include <allfold.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { kRanks = 3, kCount = 1001 };

static void Expect(bool condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "failed: %s\n", what);
  exit(EXIT_FAILURE);
}

static void Must(allfold_error* error) { Expect(error == NULL, allfold_error_get_message(error)); }

static int32_t Input(int rank, int index) { return (index * 7919 + rank * 104729) % 65537 - 30000; }

static void RunRank(const allfold_unique_id* id, int rank) {
  int32_t input[kCount];
  int32_t output[kCount];
  for (int i = 0; i < kCount; ++i) {
    input[i] = Input(rank, i);
    output[i] = INT32_MIN;
  }
  allfold_config* config = NULL;
  Must(allfold_config_new(&config));
  Must(allfold_config_set_device(config, ALLFOLD_DEVICE_CPU));
  Must(allfold_config_set_option(config, "timeout", "30s"));
  allfold_comm* comm = NULL;
  Must(allfold_comm_new(id, rank, kRanks, config, &comm));
  allfold_config_free(config);

  allfold_error* error =
      allfold_comm_all_reduce(comm, input, kCount, 99, ALLFOLD_OP_SUM, 0, output);
  Expect(allfold_error_get_code(error) == ALLFOLD_ERROR_CODE_INVALID_ARGUMENT,
         "an unknown type is refused");
  allfold_error_free(error);

  Must(
      allfold_comm_all_reduce(comm, input, kCount, ALLFOLD_DTYPE_INT32, ALLFOLD_OP_SUM, 0, output));
  for (int i = 0; i < kCount; ++i) {
    Expect(output[i] == Input(0, i) + Input(1, i) + Input(2, i), "the sum is right");
  }
  allfold_comm_free(comm);
  Expect(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) == NULL, "the CPU needs no CUDA driver");
  Expect(dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD) == NULL, "the CPU needs no NCCL");
}

int main(void) {
  Expect(allfold_version() == ALLFOLD_VERSION, "the library has the header's version");
  allfold_unique_id id;
  Must(allfold_unique_id_generate(NULL, &id));
  for (int rank = 0; rank < kRanks; ++rank) {
    const pid_t child = fork();
    Expect(child >= 0, "fork");
    if (child > 0) continue;
    RunRank(&id, rank);
    return EXIT_SUCCESS;
  }
  for (int rank = 0; rank < kRanks; ++rank) {
    int status = 0;
    Expect(wait(&status) > 0 && status == 0, "every rank succeeds");
  }
  return EXIT_SUCCESS;
}
