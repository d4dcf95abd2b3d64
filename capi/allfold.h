/*
 * allfold: collectives for tensor-parallel inference.
 * SPDX-License-Identifier: Apache-2.0
 *
 * Conventions, which hold unless a function's comment says otherwise:
 *
 * - Errors. A function that returns `allfold_error *` returns NULL on success. Otherwise the
 *   caller owns the error, and no output handle or value has been written.
 * - Ownership. What a `_new` function makes is released by the type's `_free`, which accepts NULL
 *   and must not overlap another call on that object. Arguments are borrowed for the call only.
 * - Threads. Any thread may make any call. There is no thread-local state, and the thread's
 *   current CUDA device is left as it was found.
 * - "Collective": every rank of the communicator makes the call, in the same order. "Blocks": the
 *   call waits for other ranks, for at most the communicator's timeout at each step. A function
 *   that says neither is local and returns promptly.
 * - Streams are `cudaStream_t` values as integers; 0 is the legacy default stream. A communicator
 *   on the CPU ignores them.
 * - Later releases may add values to any enum.
 */

#ifndef ALLFOLD_H_
#define ALLFOLD_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/** The version of this header, as major * 10000 + minor * 100 + patch. */
#define ALLFOLD_VERSION 10100

/** The size of a unique ID in bytes. */
#define ALLFOLD_UNIQUE_ID_SIZE 128

/** The device that stands for the CPU. CUDA devices are numbered from 0. */
#define ALLFOLD_DEVICE_CPU -1

/**
 * Lets the library choose the device: the CPU where there is no GPU; else the launcher's local
 * rank modulo the number of GPUs in `allfold_comm_new_from_env`; else the current CUDA device.
 */
#define ALLFOLD_DEVICE_AUTO -2

/** Stands for "no rank". */
#define ALLFOLD_RANK_NONE -1

/** The kind of an error. The message has the details. */
enum allfold_error_code
#ifdef __cplusplus
    : int32_t
#endif  // __cplusplus
{
  /** Success: the code of a NULL error. */
  ALLFOLD_ERROR_CODE_OK = 0,
  /** An argument, option or environment variable is wrong. Nothing was changed. */
  ALLFOLD_ERROR_CODE_INVALID_ARGUMENT = 1,
  /** The call does not fit the object's state, such as a collective after a shutdown. */
  ALLFOLD_ERROR_CODE_INVALID_STATE = 2,
  /** This machine or this placement of ranks cannot serve the request. */
  ALLFOLD_ERROR_CODE_UNSUPPORTED = 3,
  /** A rank did not arrive within the timeout. */
  ALLFOLD_ERROR_CODE_TIMEOUT = 4,
  /** A rank died, lost its connection or left early. */
  ALLFOLD_ERROR_CODE_PEER_LOST = 5,
  /** A rank aborted the communicator, or its interrupt callback did. */
  ALLFOLD_ERROR_CODE_ABORTED = 6,
  /** Ranks disagree on a call, a rank number, the world size, a setting or the protocol. */
  ALLFOLD_ERROR_CODE_MISMATCH = 7,
  /** An address cannot be resolved or listened on. */
  ALLFOLD_ERROR_CODE_NETWORK = 8,
  /** The token, or the unique ID's secret, is not the one that rank 0 has. */
  ALLFOLD_ERROR_CODE_AUTHENTICATION = 9,
  /** Host or device memory ran out. */
  ALLFOLD_ERROR_CODE_OUT_OF_MEMORY = 10,
  /** An operating system call failed. */
  ALLFOLD_ERROR_CODE_SYSTEM = 11,
  /** A CUDA call failed. */
  ALLFOLD_ERROR_CODE_CUDA = 12,
  /** An NCCL call failed. */
  ALLFOLD_ERROR_CODE_NCCL = 13,
  /** A fault in allfold itself. */
  ALLFOLD_ERROR_CODE_INTERNAL = 14,
};
#ifndef __cplusplus
typedef int32_t allfold_error_code;
#endif  // __cplusplus

/** The type of an element. The numbers below 32 are NCCL's. */
enum allfold_dtype
#ifdef __cplusplus
    : int32_t
#endif  // __cplusplus
{
  ALLFOLD_DTYPE_INT8 = 0,
  ALLFOLD_DTYPE_UINT8 = 1,
  ALLFOLD_DTYPE_INT32 = 2,
  ALLFOLD_DTYPE_UINT32 = 3,
  ALLFOLD_DTYPE_INT64 = 4,
  ALLFOLD_DTYPE_UINT64 = 5,
  ALLFOLD_DTYPE_FLOAT16 = 6,
  ALLFOLD_DTYPE_FLOAT32 = 7,
  ALLFOLD_DTYPE_FLOAT64 = 8,
  ALLFOLD_DTYPE_BFLOAT16 = 9,
  /** Has no infinity: a result beyond 448 becomes 448, with its sign. */
  ALLFOLD_DTYPE_FLOAT8_E4M3 = 10,
  /** A finite result beyond 57,344 becomes 57,344, with its sign. An infinite one stays so. */
  ALLFOLD_DTYPE_FLOAT8_E5M2 = 11,
  /**
   * One byte, which is true unless it is 0. A reduction gives 0 or 1: sum and max are "or", prod and
   * min are "and", and avg is refused.
   */
  ALLFOLD_DTYPE_BOOL = 32,
  ALLFOLD_DTYPE_INT16 = 33,
  ALLFOLD_DTYPE_UINT16 = 34,
};
#ifndef __cplusplus
typedef int32_t allfold_dtype;
#endif  // __cplusplus

/**
 * A reduction operator. The numbers below 32 are NCCL's.
 *
 * Element i of a result is `((x0[i] op x1[i]) op x2[i]) ...` in rank order. Floats of 8 and 16 bits
 * accumulate in float32 and round once, to nearest even. Integers wrap. Subnormals and the sign of
 * zero survive. A NaN result has every bit set but the sign. Only a reduction that NCCL does may
 * differ, and deterministic mode gives it none.
 */
enum allfold_op
#ifdef __cplusplus
    : int32_t
#endif  // __cplusplus
{
  ALLFOLD_OP_SUM = 0,
  ALLFOLD_OP_PROD = 1,
  /** Propagates NaN, and orders -0 below +0. */
  ALLFOLD_OP_MAX = 2,
  /** Propagates NaN, and orders -0 below +0. */
  ALLFOLD_OP_MIN = 3,
  /** The accumulated sum over the world size. Integers round toward zero. */
  ALLFOLD_OP_AVG = 4,
  /** These three are bitwise, and refuse float types. */
  ALLFOLD_OP_BAND = 32,
  ALLFOLD_OP_BOR = 33,
  ALLFOLD_OP_BXOR = 34,
};
#ifndef __cplusplus
typedef int32_t allfold_op;
#endif  // __cplusplus

/**
 * How a fused norm makes `quantized_output` of its `output`. The elements are
 * `ALLFOLD_DTYPE_FLOAT8_E4M3`, and an element times its scale stands for that of `output`.
 */
enum allfold_quantization
#ifdef __cplusplus
    : int32_t
#endif  // __cplusplus
{
  ALLFOLD_QUANTIZATION_NONE = 0,
  /** `output * (1 / scales[0])`. That one scale is only read. */
  ALLFOLD_QUANTIZATION_FP8_STATIC = 1,
  /**
   * `output / scales[row]`. Each row's scale is written: its largest magnitude over 448, but at
   * least 1 / (448 * 512), and NaN if the row is not finite.
   */
  ALLFOLD_QUANTIZATION_FP8_PER_ROW = 2,
};
#ifndef __cplusplus
typedef int32_t allfold_quantization;
#endif  // __cplusplus

/** Names a collective in a route query. */
enum allfold_collective
#ifdef __cplusplus
    : int32_t
#endif  // __cplusplus
{
  ALLFOLD_COLLECTIVE_ALL_REDUCE = 0,
  ALLFOLD_COLLECTIVE_ALL_GATHER = 1,
  ALLFOLD_COLLECTIVE_REDUCE_SCATTER = 2,
  ALLFOLD_COLLECTIVE_BROADCAST = 3,
  ALLFOLD_COLLECTIVE_ALLTOALL_TRANSPOSE = 4,
  ALLFOLD_COLLECTIVE_BARRIER = 5,
  /** `allfold_comm_all_reduce_norm` too. */
  ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM = 6,
  ALLFOLD_COLLECTIVE_REDUCE = 7,
  ALLFOLD_COLLECTIVE_GATHER = 8,
  ALLFOLD_COLLECTIVE_SCATTER = 9,
  ALLFOLD_COLLECTIVE_ALLTOALL = 10,
  ALLFOLD_COLLECTIVE_ALL_GATHERV = 11,
  ALLFOLD_COLLECTIVE_ALLTOALLV = 12,
  /** Every way of sending and receiving messages. */
  ALLFOLD_COLLECTIVE_SEND_RECEIVE = 13,
};
#ifndef __cplusplus
typedef int32_t allfold_collective;
#endif  // __cplusplus

/** What carries a call's data. */
enum allfold_backend
#ifdef __cplusplus
    : int32_t
#endif  // __cplusplus
{
  /** Shared memory between CPU ranks. */
  ALLFOLD_BACKEND_HOST = 0,
  /** allfold's own kernels, over peer memory or through host memory. */
  ALLFOLD_BACKEND_CUDA = 1,
  ALLFOLD_BACKEND_NCCL = 2,
  /** UCX, between CPU ranks that are on several machines or number more than 64. */
  ALLFOLD_BACKEND_UCX = 3,
};
#ifndef __cplusplus
typedef int32_t allfold_backend;
#endif  // __cplusplus

/** How a back end carries out a call. */
enum allfold_algorithm
#ifdef __cplusplus
    : int32_t
#endif  // __cplusplus
{
  /** One exchange: each rank receives all that its result depends on. */
  ALLFOLD_ALGORITHM_ONE_SHOT = 0,
  /** Each rank reduces or receives one shard, then the shards are gathered. */
  ALLFOLD_ALGORITHM_TWO_SHOT = 1,
  /** Two-shot for large messages: in place on registered buffers, else staged in chunks. */
  ALLFOLD_ALGORITHM_CHUNKED = 2,
  /** NCCL's own collective. */
  ALLFOLD_ALGORITHM_DELEGATED = 3,
  /** NCCL moves the shards, and allfold reduces them in rank order. */
  ALLFOLD_ALGORITHM_ORDERED = 4,
  /** allfold reduces inside each machine, and NCCL between them. It counts as NCCL's reduction. */
  ALLFOLD_ALGORITHM_TWO_LEVEL = 5,
};
#ifndef __cplusplus
typedef int32_t allfold_algorithm;
#endif  // __cplusplus

/** The weight of a log line. */
enum allfold_log_level
#ifdef __cplusplus
    : int32_t
#endif  // __cplusplus
{
  ALLFOLD_LOG_LEVEL_ERROR = 1,
  ALLFOLD_LOG_LEVEL_WARN = 2,
  ALLFOLD_LOG_LEVEL_INFO = 3,
  ALLFOLD_LOG_LEVEL_DEBUG = 4,
};
#ifndef __cplusplus
typedef int32_t allfold_log_level;
#endif  // __cplusplus

/** Memory on the CPU or a GPU. */
typedef struct allfold_buffer allfold_buffer;

/**
 * One rank's end of a set of ranks. Calls from several threads are serialised; abort, check, wait
 * and the getters do not queue behind a blocked call.
 */
typedef struct allfold_comm allfold_comm;

/** Settings for a new communicator. Not to be changed while another thread uses it. */
typedef struct allfold_config allfold_config;

/** A failure: a code, a message and perhaps a rank. Immutable. */
typedef struct allfold_error allfold_error;

/** A captured CUDA graph, ready to launch. */
typedef struct allfold_graph allfold_graph;

/** A description of this machine. Immutable. */
typedef struct allfold_report allfold_report;

/** Messages that are on their way. Several threads may wait for one. */
typedef struct allfold_request allfold_request;

/** A CUDA stream. */
typedef struct allfold_stream allfold_stream;

/**
 * Lets ranks find and trust each other. It is a plain value, to copy by any means, and holds a
 * secret. As text it is its bytes in hexadecimal.
 */
typedef struct allfold_unique_id {
  uint8_t bytes[ALLFOLD_UNIQUE_ID_SIZE];
} allfold_unique_id;

/** The way that a call would take. */
typedef struct allfold_route {
  allfold_backend backend;
  allfold_algorithm algorithm;
  /** Why, for people to read. A static string. */
  const char *reason;
} allfold_route;

/** One message of a batch: `count` elements at `data`, to or from the rank `peer`. */
typedef struct allfold_message {
  /** A message that is sent is only read. It may be NULL if `count` is 0. */
  void *data;
  uint64_t count;
  allfold_dtype dtype;
  int32_t peer;
} allfold_message;

/**
 * The norm of `allfold_comm_all_reduce_norm`. Zero the whole struct first, as an initializer does.
 * Then set `size`, `weight` and `weight_dtype`; a zero in any other field leaves its step out. The
 * struct is in host memory, and what it points to is on the communicator's device.
 */
typedef struct allfold_norm {
  /**
   * `sizeof(allfold_norm)`. Later releases may add fields. A library that lacks one takes it if it is
   * zero, and otherwise returns `ALLFOLD_ERROR_CODE_UNSUPPORTED`.
   */
  size_t size;
  /** `hidden_size` elements. */
  const void *weight;
  /** The call's `dtype`, or float32. */
  allfold_dtype weight_dtype;
  /** Added to each weight in float32: 1 for Gemma's norm. Finite. */
  float weight_offset;
  /** Finite and not negative. */
  float epsilon;
  allfold_quantization quantization;
  /** A byte for each element of `output`. NULL without quantization, as `scales` is. */
  void *quantized_output;
  float *scales;
} allfold_norm;

/**
 * Receives one log line, which is valid during the call only. It may run on any thread, the
 * library's own too, and must not call allfold.
 */
typedef void (*allfold_log_callback)(void *context, allfold_log_level level, const char *message);

/**
 * Returns true to give up a blocked call. It runs on the blocked thread, some tens of times a
 * second, and must not call allfold.
 */
typedef bool (*allfold_interrupt_callback)(void *context);

#ifdef __cplusplus
extern "C" {
#endif  // __cplusplus

/** The loaded library's version, in the form of `ALLFOLD_VERSION`. */
uint32_t allfold_version(void);

/** The error's code. */
allfold_error_code allfold_error_get_code(const allfold_error *error);

/**
 * The cause and the remedy, for people to read. The error owns the text, which is one line of
 * valid UTF-8 with no control characters. Empty for NULL.
 */
const char *allfold_error_get_message(const allfold_error *error);

/** The rank that caused the error, or `ALLFOLD_RANK_NONE` where none is known to be at fault. */
int32_t allfold_error_get_rank(const allfold_error *error);

/** Releases an error. */
void allfold_error_free(allfold_error *error);

/** The bytes in one element, or 0 for an unknown type. */
size_t allfold_dtype_get_size(allfold_dtype dtype);

/**
 * A type for elements that allfold does not know, which is counted in bytes and serves calls that
 * only move data. Two ranks that give different types get a mismatch, where `allfold_comm_check` says
 * that one is caught. In those calls `ALLFOLD_DTYPE_UINT8` matches any type of equal bytes and any
 * shape of another type, so a rank that gives it may finish a call that two others fail.
 *
 * `name` is NumPy's type string where there is one, such as "<c8". The value is a digest, so about
 * one pair of names in 30,000 passes as equal. It needs no release, and must not be stored for
 * another version of the library. For NULL it is a value that every call refuses.
 */
allfold_dtype allfold_dtype_opaque(const char *name);

/**
 * `dtype` with a digest of an array's `shape`, in place of any that it had. Every call takes it as
 * it takes `dtype`, and two ranks that give one type with different shapes are a mismatch. A rank
 * that gives no shape matches any. The value is a digest like `allfold_dtype_opaque`'s. For an unknown
 * `dtype`, or a NULL `shape` with dimensions, it is a value that every call refuses.
 */
allfold_dtype allfold_dtype_with_shape(allfold_dtype dtype, const uint64_t *shape,
                                       size_t dimensions);

/** A static name such as "cuda", or "unknown". */
const char *allfold_backend_get_name(allfold_backend backend);

/** A static name such as "one_shot", or "unknown". */
const char *allfold_algorithm_get_name(allfold_algorithm algorithm);

/** The number of CUDA devices that this process can use: 0 where there is no driver. */
int32_t allfold_device_count(void);

/**
 * Makes an empty configuration. An option that is not set comes from the environment variable
 * `ALLFOLD_<NAME>`, read when a communicator is made, or else from its default.
 */
allfold_error *allfold_config_new(allfold_config **config);

/**
 * Sets the device: a CUDA ordinal, `ALLFOLD_DEVICE_CPU`, or `ALLFOLD_DEVICE_AUTO` (the default),
 * with which the variable `ALLFOLD_DEVICE` applies.
 */
allfold_error *allfold_config_set_device(allfold_config *config, int32_t device);

/**
 * Sets an option from text, such as "timeout" to "30s" or "deterministic" to "true".
 * docs/configuration.md lists them.
 */
allfold_error *allfold_config_set_option(allfold_config *config, const char *name,
                                         const char *value);

/**
 * Sends log lines to `callback` in place of standard error; NULL undoes that. The option "log"
 * chooses the level, which with a callback defaults to "info". `context` must outlive each
 * communicator made with this configuration, and the groups and successors made from those.
 */
allfold_error *allfold_config_set_log_callback(allfold_config *config,
                                               allfold_log_callback callback, void *context);

/**
 * Lets `callback` interrupt blocked calls, also those that join or queue behind another; NULL undoes
 * that. An interrupted call fails with `ALLFOLD_ERROR_CODE_ABORTED` and, unless it only waits for a
 * GPU's stream or request, aborts the communicator. `context` must live as long as a log callback's.
 */
allfold_error *allfold_config_set_interrupt_callback(allfold_config *config,
                                                     allfold_interrupt_callback callback,
                                                     void *context);

/** Releases a configuration. Communicators keep their own copy. */
void allfold_config_free(allfold_config *config);

/**
 * Makes a unique ID, which holds no resource: its maker need not be a rank, and may exit.
 *
 * With a NULL `address` it serves ranks that share one machine and network namespace, unless
 * `ALLFOLD_ADDRESS` is set. Otherwise `address` is where rank 0 will listen: "host:port",
 * "[ipv6]:port", or a host of this machine alone, for which a free port is chosen.
 */
allfold_error *allfold_unique_id_generate(const char *address, allfold_unique_id *id);

/**
 * Joins the `world_size` ranks that hold `id`, in any order. A NULL `config` is an empty one. The
 * limit is 1,024 ranks. CPU ranks need UCX if they are on several machines or more than 64. A child
 * forked from a rank may only free the communicator. Collective; blocks.
 */
allfold_error *allfold_comm_new(const allfold_unique_id *id, int32_t rank, int32_t world_size,
                                const allfold_config *config, allfold_comm **comm);

/**
 * Joins at `host` and `port`, where rank 0 listens. With the option "token", only ranks that know
 * it get in. Collective; blocks.
 */
allfold_error *allfold_comm_new_from_address(const char *host, uint16_t port, int32_t rank,
                                             int32_t world_size, const allfold_config *config,
                                             allfold_comm **comm);

/**
 * Joins the ranks that `allfold run`, torchrun, mpirun, mpiexec or srun started. Collective; blocks.
 */
allfold_error *allfold_comm_new_from_env(const allfold_config *config, allfold_comm **comm);

/**
 * Makes a communicator of the listed ranks of `parent`, numbered in ascending order. Every rank of
 * `parent` passes the same list, and those not in it get NULL. The group has the parent's device,
 * and the parent's value for whatever `config` does not set. It may outlive the parent.
 * Collective; blocks.
 */
allfold_error *allfold_comm_new_group(allfold_comm *parent, const int32_t *ranks, size_t rank_count,
                                      const allfold_config *config, allfold_comm **group);

/**
 * Makes a communicator of the ranks of `failed` that are alive and make this call, in their old
 * order. Dead ranks are left out at once, and silent ones at the timeout. `config` is as for a
 * group. `failed` must have failed, and must still be freed. Collective over survivors; blocks.
 */
allfold_error *allfold_comm_new_from_survivors(allfold_comm *failed, const allfold_config *config,
                                               allfold_comm **comm);

/**
 * Releases this rank's end. It needs no peer, though it may give data that is on its way a moment to
 * leave. Eager collectives already on a stream still finish; graph replays must have finished, and
 * on a GPU so must calls on its requests. A graph that is replayed afterwards fails, as after
 * `allfold_comm_shutdown`, if its calls took a native route; one that holds NCCL calls must not be
 * replayed.
 */
void allfold_comm_free(allfold_comm *comm);

/** This rank's number, or `ALLFOLD_RANK_NONE` for NULL. */
int32_t allfold_comm_get_rank(const allfold_comm *comm);

/** The number of ranks, or 0 for NULL. */
int32_t allfold_comm_get_world_size(const allfold_comm *comm);

/** The CUDA ordinal or `ALLFOLD_DEVICE_CPU`; `ALLFOLD_DEVICE_AUTO` for NULL. */
int32_t allfold_comm_get_device(const allfold_comm *comm);

/**
 * The number that `rank` had in the communicator from which this one was made, as a group or from
 * survivors. Where there was none, `rank` itself.
 */
allfold_error *allfold_comm_get_parent_rank(const allfold_comm *comm, int32_t rank,
                                            int32_t *parent_rank);

/**
 * The number in `other` of the member that is `rank` in `comm`, or `ALLFOLD_RANK_NONE` if it is
 * not in `other`. The two must descend from one join.
 */
allfold_error *allfold_comm_translate_rank(const allfold_comm *comm, int32_t rank,
                                           const allfold_comm *other, int32_t *other_rank);

/**
 * Reduces the ranks' `count` elements into every rank's `output`, which may equal `input`.
 *
 * This and the collectives below share these rules. Buffers are on the communicator's device,
 * aligned to their element, and overlap only as stated. On the CPU the call blocks. On a GPU it is
 * put on `stream` without waiting and can be captured in a CUDA graph; a failure then shows at a
 * later call, check or wait. A float output that a failure left incomplete is filled with NaN. The
 * library orders a communicator's calls and graph replays, on any streams, as they were made and
 * launched; but the caller must order replays with the option "order_graphs" off, and calls that are
 * in or after a graph's conditional node. A count of 0 is still a call that every rank makes. A call
 * refused for its arguments is not made, and the peers are not told: correct it or abort. Collective.
 */
allfold_error *allfold_comm_all_reduce(allfold_comm *comm, const void *input, uint64_t count,
                                       allfold_dtype dtype, allfold_op op, uintptr_t stream,
                                       void *output);

/**
 * Sums `input` over the ranks, adds `residual`, and normalises each of `rows` rows:
 *
 *     residual_output = all_reduce(input) + residual
 *     output = residual_output / sqrt(mean(residual_output^2) + epsilon) * weight
 *
 * `dtype` is float16, bfloat16 or float32. `weight` has `hidden_size` elements, from 1 to 32,768.
 * `epsilon` is finite and not negative. `output` is computed in float32 and rounded once. Unless
 * NCCL reduces (see `allfold_op`), `residual_output` has the bits of the two separate steps, and a
 * row's output does not depend on the other rows. `output` may equal `input`, and `residual_output`
 * may equal `residual` or `input`. Collective.
 */
allfold_error *allfold_comm_all_reduce_rms_norm(allfold_comm *comm, const void *input,
                                                const void *residual, const void *weight,
                                                uint64_t rows, uint64_t hidden_size,
                                                allfold_dtype dtype, float epsilon,
                                                uintptr_t stream, void *output,
                                                void *residual_output);

/**
 * `allfold_comm_all_reduce_rms_norm`, with its rules and its bits, in more forms:
 *
 *     residual_output = all_reduce(input) + residual
 *     output = residual_output / sqrt(mean(residual_output^2) + epsilon) * (weight_offset + weight)
 *     quantized_output = quantize(output)
 *
 * With a NULL `residual` nothing is added, and a NULL `residual_output` is not written. `output` is
 * always written; to need no memory for it, let it equal `input`. It is a mismatch if ranks differ in
 * `weight_dtype` or `quantization`, or in whether they have a residual or an offset. Collective.
 */
allfold_error *allfold_comm_all_reduce_norm(allfold_comm *comm, const void *input,
                                            const void *residual, const allfold_norm *norm,
                                            uint64_t rows, uint64_t hidden_size,
                                            allfold_dtype dtype, uintptr_t stream, void *output,
                                            void *residual_output);

/**
 * Puts each rank's `count` elements into every rank's `output`, in rank order. `input` may be this
 * rank's own part of `output`. Collective.
 */
allfold_error *allfold_comm_all_gather(allfold_comm *comm, const void *input, uint64_t count,
                                       allfold_dtype dtype, uintptr_t stream, void *output);

/**
 * Reduces inputs of `world_size * count` elements, and gives rank r part r of the result. `output`
 * may be this rank's own part of `input`. Collective.
 */
allfold_error *allfold_comm_reduce_scatter(allfold_comm *comm, const void *input, uint64_t count,
                                           allfold_dtype dtype, allfold_op op, uintptr_t stream,
                                           void *output);

/**
 * Copies `count` elements from the `input` of `root` to every rank's `output`, which may equal
 * `input`. The other ranks' `input` is ignored and may be NULL. Collective.
 */
allfold_error *allfold_comm_broadcast(allfold_comm *comm, const void *input, uint64_t count,
                                      allfold_dtype dtype, int32_t root, uintptr_t stream,
                                      void *output);

/**
 * Reduces the ranks' `count` elements into the `output` of `root`, which may equal `input`. The other
 * ranks' `output` is ignored and may be NULL. Collective.
 */
allfold_error *allfold_comm_reduce(allfold_comm *comm, const void *input, uint64_t count,
                                   allfold_dtype dtype, allfold_op op, int32_t root,
                                   uintptr_t stream, void *output);

/**
 * Puts each rank's `count` elements into the `output` of `root`, in rank order. The root's `input` may
 * be its own part of `output`. The other ranks' `output` is ignored and may be NULL. Collective.
 */
allfold_error *allfold_comm_gather(allfold_comm *comm, const void *input, uint64_t count,
                                   allfold_dtype dtype, int32_t root, uintptr_t stream, void *output);

/**
 * Gives rank r part r of the `world_size * count` elements at the `input` of `root`. The root's
 * `output` may be its own part of `input`. The other ranks' `input` is ignored and may be NULL.
 * Collective.
 */
allfold_error *allfold_comm_scatter(allfold_comm *comm, const void *input, uint64_t count,
                                    allfold_dtype dtype, int32_t root, uintptr_t stream, void *output);

/**
 * Makes part r of rank s's `input` part s of rank r's `output`. Both have `world_size` parts of
 * `count` elements, and must not overlap. Collective.
 */
allfold_error *allfold_comm_alltoall(allfold_comm *comm, const void *input, uint64_t count,
                                     allfold_dtype dtype, uintptr_t stream, void *output);

/**
 * Puts the `counts[r]` elements of each rank r into every rank's `output`, packed in rank order.
 * All ranks give the same `world_size` counts, in host memory, and any may be 0. `input` may be this
 * rank's own part of `output`. Collective.
 */
allfold_error *allfold_comm_all_gatherv(allfold_comm *comm, const void *input,
                                        const uint64_t *counts, allfold_dtype dtype,
                                        uintptr_t stream, void *output);

/**
 * Gives each rank r the `input_counts[r]` elements of part r of `input`, and makes the
 * `output_counts[s]` elements from each rank s part s of `output`. Parts are packed in rank order,
 * and the buffers must not overlap. Each array has `world_size` counts, in host memory, and any may
 * be 0. Two ranks that disagree on the count between them are a mismatch. Collective.
 */
allfold_error *allfold_comm_alltoallv(allfold_comm *comm, const void *input,
                                      const uint64_t *input_counts, const uint64_t *output_counts,
                                      allfold_dtype dtype, uintptr_t stream, void *output);

/**
 * With W ranks, turns row-major inputs [rows, columns] into outputs [rows / W, W * columns]:
 *
 *     output_r[t, s * columns + j] = input_s[r * (rows / W) + t, j]
 *
 * W must divide `rows`, and the buffers must not overlap. For elements of another size, pass
 * `ALLFOLD_DTYPE_UINT8` and count the columns in bytes. Collective.
 */
allfold_error *allfold_comm_alltoall_transpose(allfold_comm *comm, const void *input, uint64_t rows,
                                               uint64_t columns, allfold_dtype dtype,
                                               uintptr_t stream, void *output);

/** Completes when every rank has reached it: on a GPU, in stream order. Collective. */
allfold_error *allfold_comm_barrier(allfold_comm *comm, uintptr_t stream);

/**
 * Sends `count` elements to `peer`, whose next receive from this rank gets them. It may have to wait
 * for that receive, so where two ranks or a ring all send first, use a batch or requests.
 *
 * Messages involve their two ranks only, and follow the rules of `allfold_comm_all_reduce` for
 * buffers, streams, graphs and failure. Those from one rank to another keep their order. A count of
 * 0 is still a message, and a size or type that the receiver does not expect is a mismatch. On a GPU
 * a rank's messages and collectives run one after another, so both ends must have a message between
 * the same two collectives. On the CPU the call blocks, but waits for no other thread's
 * messages or collectives, nor they for it.
 */
allfold_error *allfold_comm_send(allfold_comm *comm, const void *input, uint64_t count,
                                 allfold_dtype dtype, int32_t peer, uintptr_t stream);

/** Receives the next message from `peer`, which has `count` elements. See `allfold_comm_send`. */
allfold_error *allfold_comm_receive(allfold_comm *comm, uint64_t count, allfold_dtype dtype,
                                    int32_t peer, uintptr_t stream, void *output);

/**
 * Sends and receives a batch of messages, of which none waits for another but the earlier ones of
 * its own peer and direction. The peers may batch theirs otherwise, and a peer may be this rank. An
 * array is in host memory, and may be NULL if its count is 0. A receive must overlap no other message.
 * `ALLFOLD_BACKEND_CUDA` refuses more than 128 messages, held requests' included. See
 * `allfold_comm_send`.
 */
allfold_error *allfold_comm_send_receive(allfold_comm *comm, const allfold_message *sends,
                                         size_t send_count, const allfold_message *receives,
                                         size_t receive_count, uintptr_t stream);

/**
 * `allfold_comm_send_receive` that returns at once, and follows the earlier work of `stream`. The
 * messages' data is borrowed until the request is done or has failed, and on a GPU after a failure
 * until it is joined. `comm` may be freed first: a request not yet known to be done then fails.
 *
 * On the CPU the messages start at once and go on by themselves, and the timeout runs from the first
 * wait, test or join.
 *
 * On a GPU a rank's requests are held until one of them is waited for, tested, joined or freed, or
 * the rank next sends or receives without a request. They start as one batch, which only then takes
 * its place among the rank's calls and graph launches. It finishes as a whole, and holds up the
 * communicator's later calls and the stream of the call that starts it. So make all requests that
 * depend on each other, such as a ring's send and receive, before waiting for any, and make none
 * whose peer waits for a later call of this rank. One that is made in a capture must be joined in it.
 */
allfold_error *allfold_request_new(allfold_comm *comm, const allfold_message *sends,
                                   size_t send_count, const allfold_message *receives,
                                   size_t receive_count, uintptr_t stream,
                                   allfold_request **request);

/**
 * Waits until the request is done or `timeout_ms` has passed, and says which in `done`. A timeout of
 * 0 only tests, and a negative one sets no limit of its own. Returns the communicator's failure if
 * that comes first. Once it has said `done`, it always does. On the NCCL route, starting the first
 * message with a peer blocks until that peer starts its own.
 */
allfold_error *allfold_request_wait(allfold_request *request, int64_t timeout_ms, bool *done);

/**
 * Makes later work on `stream` follow the request, without waiting, also where it returns the
 * communicator's failure. On the CPU it blocks until the request is done.
 */
allfold_error *allfold_request_join(allfold_request *request, uintptr_t stream);

/**
 * Releases a request, which does not cancel it. On the CPU it first blocks until the request is done
 * or has failed; abort the communicator to end that. On a GPU the messages still run.
 */
void allfold_request_free(allfold_request *request);

/**
 * Returns the communicator's failure, or NULL if it has had none. A timeout, a lost peer, an abort
 * or a mismatched call fails it on every rank, for good, and the first cause is kept. On the NCCL
 * route a mismatch is caught only with the option "nccl_check_calls"; without it, it may time out
 * or give wrong results.
 */
allfold_error *allfold_comm_check(const allfold_comm *comm);

/**
 * Waits until `stream` is idle or `timeout_ms` has passed, and says which in `done`. A negative
 * timeout sets no limit of its own. Returns the communicator's failure as soon as there is one, so
 * NULL with `done` set means that the results are good. On the CPU it is done at once. A stream
 * that is being captured is refused.
 */
allfold_error *allfold_comm_wait(const allfold_comm *comm, uintptr_t stream, int64_t timeout_ms,
                                 bool *done);

/**
 * Fails the communicator on every rank, which releases blocked calls and running kernels.
 * `reason`, which may be NULL, becomes part of their error. Does nothing to one that has failed.
 */
void allfold_comm_abort(allfold_comm *comm, const char *reason);

/**
 * Waits for this rank's eager collectives, then releases the workspace, the registrations and
 * NCCL's communicator. Until a restart, collectives are refused, and a graph replay fills float
 * outputs with NaN and makes the next `allfold_comm_wait` return
 * `ALLFOLD_ERROR_CODE_INVALID_STATE`. Replays must have finished, graphs that hold NCCL calls must
 * be freed, no capture scope may be open, and every message must have been received and no request
 * be held or unfinished. Idempotent. Collective; blocks.
 */
allfold_error *allfold_comm_shutdown(allfold_comm *comm);

/**
 * Undoes a shutdown, but for its loss of registrations. Graphs on native routes work again, staged.
 * Replays made in between must have finished. Idempotent. Collective; blocks.
 */
allfold_error *allfold_comm_restart(allfold_comm *comm);

/**
 * Shuts down each group made from `comm`, at any depth, but not `comm`. A communicator of survivors
 * counts as a group, and one that a member has freed is skipped. Collective; blocks.
 */
allfold_error *allfold_comm_shutdown_groups(allfold_comm *comm);

/** Restarts each group made from `comm`, at any depth. Collective; blocks. */
allfold_error *allfold_comm_restart_groups(allfold_comm *comm);

/** Whether the communicator is between a shutdown and a restart. False for NULL. */
bool allfold_comm_is_shut_down(const allfold_comm *comm);

/**
 * Opens a scope that records the buffers of calls captured in CUDA graphs. Scopes only add speed:
 * a graph captured outside one is right too. They do not nest. Collective.
 */
allfold_error *allfold_comm_begin_capture_scope(allfold_comm *comm);

/**
 * Closes the scope and registers the recorded buffers, so that replays reach them with no staging
 * copy. Memory that cannot be shared stays staged. Call it after the stream's capture has ended.
 * Collective; blocks.
 */
allfold_error *allfold_comm_end_capture_scope(allfold_comm *comm);

/**
 * Closes the scope, if one is open, without registering or waiting: for error paths. Other ranks
 * may end theirs as usual.
 */
void allfold_comm_cancel_capture_scope(allfold_comm *comm);

/**
 * Registers `size` bytes at `data`, so that large all-reduces on them need no staging copy. Each rank
 * passes its own buffer, and keeps it allocated until it is unregistered; only memory from cuMemMap
 * may be unmapped or remapped meanwhile. Whole CUDA allocations are shared, and memory that cannot be
 * shared stays staged. After a failure, a peer may write to registered memory until its own kernel
 * has returned. Collective; blocks.
 */
allfold_error *allfold_comm_register_buffer(allfold_comm *comm, const void *data, size_t size);

/** Undoes one registration, once this rank's collectives have finished. Collective; blocks. */
allfold_error *allfold_comm_unregister_buffer(allfold_comm *comm, const void *data);

/**
 * Undoes the registrations of all capture scopes, once this rank's eager collectives have finished.
 * Replays must have finished, and no scope may be open. Call it before freeing their memory. Their
 * graphs still work, staged. Collective; blocks.
 */
allfold_error *allfold_comm_clear_captures(allfold_comm *comm);

/**
 * The route of a call with this `count`: `rows * columns` or `rows * hidden_size` where it has
 * those, and of no account for messages and for counts by rank. Every rank gets the same answer. It
 * is that of a sum: bitwise operators never take `ALLFOLD_ALGORITHM_DELEGATED`, and neither they nor
 * avg take `ALLFOLD_ALGORITHM_TWO_LEVEL`.
 */
allfold_error *allfold_comm_get_route(const allfold_comm *comm, allfold_collective collective,
                                      uint64_t count, allfold_dtype dtype, allfold_route *route);

/**
 * How many calls this rank has made on one route, and their input bytes. A captured call counts
 * once, however often it is replayed.
 */
allfold_error *allfold_comm_get_counters(const allfold_comm *comm, allfold_backend backend,
                                         allfold_algorithm algorithm, uint64_t *calls,
                                         uint64_t *bytes);

/** How many finished calls and replays ran on registered or symmetric buffers, with no copy. */
allfold_error *allfold_comm_get_direct_calls(const allfold_comm *comm, uint64_t *calls);

/**
 * How long this rank's collectives and messages have waited for `peer`, in all, in nanoseconds. It
 * grows while a wait goes on, so the peer whose figure grows fastest on most ranks is the straggler.
 * Short waits are not counted, which keeps them free: see docs/communicators.md for each route.
 */
allfold_error *allfold_comm_get_wait_time(const allfold_comm *comm, int32_t peer,
                                          uint64_t *nanoseconds);

/** Allocates `size` bytes, not initialised, on a CUDA device or `ALLFOLD_DEVICE_CPU`. */
allfold_error *allfold_buffer_new(int32_t device, size_t size, allfold_buffer **buffer);

/**
 * Allocates `size` bytes, not initialised, on the device of `comm`, which its other ranks map. Large
 * all-reduces, and on the CPU most other collectives, need no staging copy where every rank's buffers
 * lie in such memory. On a route that cannot use that, it is an ordinary buffer. Sizes may differ
 * between ranks. If any rank is refused the memory, all get that error and `comm` stays usable.
 *
 * The buffer stays shared across a restart, and may outlive `comm`. Each rank frees its own whenever
 * its calls on it have finished. A GPU gets the memory back when `comm` next allocates or registers
 * with no call in flight, shuts down or is freed. After a failure, a peer's kernel may write to it
 * until that kernel has returned. A forked child may only free it. Collective; blocks.
 */
allfold_error *allfold_buffer_new_symmetric(allfold_comm *comm, size_t size,
                                            allfold_buffer **buffer);

/** The buffer's address on its device, aligned to 256 bytes. NULL for NULL or an empty buffer. */
void *allfold_buffer_get_data(const allfold_buffer *buffer);

/** The buffer's size in bytes, or 0 for NULL. */
size_t allfold_buffer_get_size(const allfold_buffer *buffer);

/**
 * Copies `size` bytes from host memory to `offset`, after the work on `stream`, and waits for as
 * long as that takes.
 */
allfold_error *allfold_buffer_write(allfold_buffer *buffer, size_t offset, const void *source,
                                    size_t size, uintptr_t stream);

/**
 * Copies `size` bytes from `offset` to host memory, after the work on `stream`, and waits for as
 * long as that takes. It does not report failed collectives: call `allfold_comm_wait` first.
 */
allfold_error *allfold_buffer_read(const allfold_buffer *buffer, size_t offset, size_t size,
                                   uintptr_t stream, void *destination);

/** Releases a buffer. On a GPU this waits for all work on the device, as `cudaFree` does. */
void allfold_buffer_free(allfold_buffer *buffer);

/** Makes a stream on a CUDA device that does not synchronise with the default stream. */
allfold_error *allfold_stream_new(int32_t device, allfold_stream **stream);

/** The value to pass wherever a function takes `uintptr_t stream`. 0 for NULL. */
uintptr_t allfold_stream_get_handle(const allfold_stream *stream);

/**
 * Waits until the stream is idle, with no timeout. `allfold_comm_wait` also reports failed
 * collectives.
 */
allfold_error *allfold_stream_wait(const allfold_stream *stream);

/** Starts recording the stream's work in place of running it. Any thread may add to it or end it. */
allfold_error *allfold_stream_begin_capture(allfold_stream *stream);

/** Stops recording, also on failure, and makes a graph of the work. The caller owns the graph. */
allfold_error *allfold_stream_end_capture(allfold_stream *stream, allfold_graph **graph);

/** Releases a stream. Work already on it still runs. */
void allfold_stream_free(allfold_stream *stream);

/** Puts one replay of the graph on `stream`. */
allfold_error *allfold_graph_launch(allfold_graph *graph, uintptr_t stream);

/** Releases a graph. Replays already launched still run. */
void allfold_graph_free(allfold_graph *graph);

/** Examines this machine: the driver, the GPUs, peer access, NCCL and shared memory. */
allfold_error *allfold_report_new(allfold_report **report);

/** The findings, for people to read. The report owns the text. Empty for NULL. */
const char *allfold_report_get_text(const allfold_report *report);

/** Releases a report. */
void allfold_report_free(allfold_report *report);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  // ALLFOLD_H_
