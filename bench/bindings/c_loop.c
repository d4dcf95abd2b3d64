// The baseline of a binding's overhead: the same calls, made from C.
#include <allfold.h>
#include <stdlib.h>
#include <time.h>

static double Now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

// Returns the seconds that `calls` all-reduces of `count` floats take on one CPU rank, or -1.
__attribute__((visibility("default"))) double TimeAllReduce(int calls, int count) {
  allfold_unique_id id;
  allfold_config* config = NULL;
  allfold_comm* comm = NULL;
  float* data = calloc(count, sizeof *data);
  allfold_error* error = allfold_unique_id_generate(NULL, &id);
  if (!error) error = allfold_config_new(&config);
  if (!error) error = allfold_config_set_device(config, ALLFOLD_DEVICE_CPU);
  if (!error) error = allfold_comm_new(&id, 0, 1, config, &comm);
  const double start = Now();
  for (int i = 0; i < calls && !error; ++i) {
    error =
        allfold_comm_all_reduce(comm, data, count, ALLFOLD_DTYPE_FLOAT32, ALLFOLD_OP_SUM, 0, data);
  }
  const double seconds = error ? -1 : Now() - start;
  allfold_error_free(error);
  allfold_comm_free(comm);
  allfold_config_free(config);
  free(data);
  return seconds;
}
