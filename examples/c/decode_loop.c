// A tensor-parallel decode loop whose step is one CUDA graph. Start it with
//
//   allfold run -n 2 -- ./decode_loop
//
// Each layer ends in a fused all-reduce, residual add and RMSNorm. In an engine, the layer's own
// kernels write `partial` on the same stream and are captured too; here the host stands in for
// them. With no GPU the same step runs on the CPU, without a graph.
#include <allfold.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { LAYERS = 4, HIDDEN = 4096, TOKENS = 8 };
static const float kEpsilon = 1e-5F;

typedef struct {
  allfold_comm* comm;
  uintptr_t stream;
  allfold_buffer* partial;  // [LAYERS, HIDDEN]: this rank's share of each layer's result.
  allfold_buffer *residual, *weight, *hidden;  // [HIDDEN]
} Model;

static void check(allfold_error* error) {
  if (error == NULL) return;
  fprintf(stderr, "decode_loop: %s\n", allfold_error_get_message(error));
  allfold_error_free(error);
  exit(EXIT_FAILURE);
}

static float* data(const allfold_buffer* buffer) { return allfold_buffer_get_data(buffer); }

static void decode_step(const Model* model) {
  for (size_t layer = 0; layer < LAYERS; ++layer) {
    check(allfold_comm_all_reduce_rms_norm(
        model->comm, data(model->partial) + (layer * HIDDEN), data(model->residual),
        data(model->weight), /*rows=*/1, HIDDEN, ALLFOLD_DTYPE_FLOAT32, kEpsilon, model->stream,
        /*output=*/data(model->hidden), /*residual_output=*/data(model->residual)));
  }
}

// The scope lets large calls skip a staging copy. The graph is right without it too.
static allfold_graph* capture_step(const Model* model, allfold_stream* stream) {
  allfold_graph* graph = NULL;
  check(allfold_comm_begin_capture_scope(model->comm));
  check(allfold_stream_begin_capture(stream));
  decode_step(model);
  check(allfold_stream_end_capture(stream, &graph));
  check(allfold_comm_end_capture_scope(model->comm));
  return graph;
}

// Made-up activations, which differ by token and by rank. Rank -1 has the embedding.
static float activation(int token, int rank, int i) {
  return sinf((float)((token * 7919) + (rank * 104729) + i));
}

static void write_activations(const Model* model, allfold_buffer* buffer, int token, int rank) {
  static float values[LAYERS * HIDDEN];
  const size_t size = allfold_buffer_get_size(buffer);
  for (int i = 0; i < (int)(size / sizeof(float)); ++i) values[i] = activation(token, rank, i);
  check(allfold_buffer_write(buffer, 0, values, size, model->stream));
}

// Works the step out again on the host, from every rank's activations.
static bool is_right(const float* hidden, const float* weight, int token, int world_size) {
  static double residual[HIDDEN];
  double squares = 0;
  for (int i = 0; i < HIDDEN; ++i) {
    residual[i] = activation(token, -1, i);
    for (int layer = 0; layer < LAYERS; ++layer) {
      for (int rank = 0; rank < world_size; ++rank) {
        residual[i] += activation(token, rank, (layer * HIDDEN) + i);
      }
    }
    squares += residual[i] * residual[i];
  }
  const double scale = 1 / sqrt((squares / HIDDEN) + kEpsilon);
  for (int i = 0; i < HIDDEN; ++i) {
    if (!(fabs(hidden[i] - (residual[i] * scale * weight[i])) < 1e-3)) return false;
  }
  return true;
}

int main(void) {
  Model model = {0};
  check(allfold_comm_new_from_env(/*config=*/NULL, &model.comm));
  const int rank = allfold_comm_get_rank(model.comm);
  const int device = allfold_comm_get_device(model.comm);
  allfold_stream* stream = NULL;
  if (device != ALLFOLD_DEVICE_CPU) check(allfold_stream_new(device, &stream));
  model.stream = allfold_stream_get_handle(stream);

  static float weight[HIDDEN];
  static float hidden[HIDDEN];
  check(allfold_buffer_new(device, LAYERS * sizeof(hidden), &model.partial));
  check(allfold_buffer_new(device, sizeof(hidden), &model.residual));
  check(allfold_buffer_new(device, sizeof(hidden), &model.hidden));
  check(allfold_buffer_new(device, sizeof(weight), &model.weight));
  for (int i = 0; i < HIDDEN; ++i) weight[i] = 1 + ((float)i / HIDDEN);
  check(allfold_buffer_write(model.weight, 0, weight, sizeof(weight), model.stream));

  allfold_graph* graph = stream != NULL ? capture_step(&model, stream) : NULL;
  for (int token = 0; token < TOKENS; ++token) {
    // A graph keeps its addresses, so each token's input goes into the same buffers.
    write_activations(&model, model.residual, token, -1);
    write_activations(&model, model.partial, token, rank);
    if (graph != NULL) {
      check(allfold_graph_launch(graph, model.stream));
    } else {
      decode_step(&model);
    }
    // Unlike a wait for the stream alone, this reports a rank that died or is late.
    bool done = false;
    check(allfold_comm_wait(model.comm, model.stream, /*timeout_ms=*/-1, &done));
    check(allfold_buffer_read(model.hidden, 0, sizeof(hidden), model.stream, hidden));
    if (!is_right(hidden, weight, token, allfold_comm_get_world_size(model.comm))) {
      fprintf(stderr, "decode_loop: rank %d has a wrong result for token %d\n", rank, token);
      return EXIT_FAILURE;
    }
  }
  if (rank == 0) printf("Decoded %d tokens %s.\n", TOKENS, graph ? "with a graph" : "on the CPU");

  allfold_graph_free(graph);
  check(allfold_comm_clear_captures(model.comm));  // Before the captured buffers are freed.
  allfold_buffer_free(model.partial);
  allfold_buffer_free(model.residual);
  allfold_buffer_free(model.hidden);
  allfold_buffer_free(model.weight);
  allfold_comm_free(model.comm);
  allfold_stream_free(stream);
  return EXIT_SUCCESS;
}
