// The C member of a communicator whose ranks are written in different languages. It joins from the
// environment, and sums FOLDER/input-RANK.bin, as float32, into FOLDER/output-RANK.bin.
//
// Usage: rank cpu|cuda FOLDER
#include <allfold.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void require(bool condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "C rank: %s\n", message);
  exit(EXIT_FAILURE);
}

static void check(allfold_error* error) {
  require(error == NULL, allfold_error_get_message(error));
}

static FILE* open_file(const char* folder, const char* stem, int rank, const char* mode) {
  char path[FILENAME_MAX];
  snprintf(path, sizeof(path), "%s/%s-%d.bin", folder, stem, rank);
  FILE* file = fopen(path, mode);
  require(file != NULL, "cannot open its file");
  return file;
}

static void sum(allfold_comm* comm, float* values, size_t count) {
  const size_t size = count * sizeof(float);
  allfold_buffer* buffer = NULL;
  check(allfold_buffer_new(allfold_comm_get_device(comm), size, &buffer));
  check(allfold_buffer_write(buffer, 0, values, size, /*stream=*/0));
  void* data = allfold_buffer_get_data(buffer);
  check(allfold_comm_all_reduce(comm, data, count, ALLFOLD_DTYPE_FLOAT32, ALLFOLD_OP_SUM,
                                /*stream=*/0, data));
  bool done = false;
  check(allfold_comm_wait(comm, /*stream=*/0, /*timeout_ms=*/-1, &done));
  check(allfold_buffer_read(buffer, 0, size, /*stream=*/0, values));
  allfold_buffer_free(buffer);
}

int main(int argc, char** argv) {
  require(argc == 3, "usage: rank cpu|cuda FOLDER");
  const bool on_gpu = strcmp(argv[1], "cuda") == 0;
  allfold_config* config = NULL;
  allfold_comm* comm = NULL;
  check(allfold_config_new(&config));
  check(allfold_config_set_device(config, on_gpu ? ALLFOLD_DEVICE_AUTO : ALLFOLD_DEVICE_CPU));
  check(allfold_comm_new_from_env(config, &comm));
  allfold_config_free(config);
  require(on_gpu == (allfold_comm_get_device(comm) != ALLFOLD_DEVICE_CPU), "there is no GPU");

  static float values[1 << 20];
  FILE* input = open_file(argv[2], "input", allfold_comm_get_rank(comm), "rb");
  const size_t count = fread(values, sizeof(float), sizeof(values) / sizeof(float), input);
  require(feof(input) && fclose(input) == 0, "cannot read the whole input");
  sum(comm, values, count);
  FILE* output = open_file(argv[2], "output", allfold_comm_get_rank(comm), "wb");
  const size_t written = fwrite(values, sizeof(float), count, output);
  require(fclose(output) == 0 && written == count, "cannot write the output");
  allfold_comm_free(comm);
  return EXIT_SUCCESS;
}
