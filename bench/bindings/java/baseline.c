// Prints the nanoseconds of the call that Overhead.java times, made from C in the same way.
#include <allfold.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { kCount = 16, kCalls = 2000, kBatches = 1000 };

static void Check(allfold_error* error) {
  if (error == NULL) return;
  (void)fprintf(stderr, "%s\n", allfold_error_get_message(error));
  _Exit(1);
}

static double Now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return ((double)now.tv_sec * 1e9) + (double)now.tv_nsec;
}

int main(void) {
  allfold_unique_id id;
  allfold_config* config = NULL;
  allfold_comm* comm = NULL;
  Check(allfold_unique_id_generate(NULL, &id));
  Check(allfold_config_new(&config));
  Check(allfold_config_set_device(config, ALLFOLD_DEVICE_CPU));
  Check(allfold_comm_new(&id, 0, 1, config, &comm));
  float data[kCount] = {0};
  double best = 1e18;
  for (int batch = 0; batch < kBatches; ++batch) {
    const double start = Now();
    for (int call = 0; call < kCalls; ++call) {
      Check(allfold_comm_all_reduce(comm, data, kCount, ALLFOLD_DTYPE_FLOAT32, ALLFOLD_OP_SUM, 0,
                                    data));
    }
    const double each = (Now() - start) / kCalls;
    if (each < best) best = each;
  }
  printf("%.1f\n", best);
  allfold_comm_free(comm);
  allfold_config_free(config);
  return 0;
}
