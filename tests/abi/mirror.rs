//! allfold.h as Rust declarations. cbindgen_test.py checks that cbindgen turns this file into the
//! header, so a change to one needs the same change to the other. The header has the documentation.
#![allow(non_camel_case_types)]

use std::os::raw::{c_char, c_void};

// cbindgen keeps these two names, where it would give every `usize` the same one.
type size_t = usize;
type uintptr_t = usize;

pub const ALLFOLD_VERSION: u32 = 10100;
pub const ALLFOLD_UNIQUE_ID_SIZE: usize = 128;
pub const ALLFOLD_DEVICE_CPU: i32 = -1;
pub const ALLFOLD_DEVICE_AUTO: i32 = -2;
pub const ALLFOLD_RANK_NONE: i32 = -1;

#[repr(i32)]
pub enum allfold_error_code {
    Ok = 0,
    InvalidArgument = 1,
    InvalidState = 2,
    Unsupported = 3,
    Timeout = 4,
    PeerLost = 5,
    Aborted = 6,
    Mismatch = 7,
    Network = 8,
    Authentication = 9,
    OutOfMemory = 10,
    System = 11,
    Cuda = 12,
    Nccl = 13,
    Internal = 14,
}

#[repr(i32)]
pub enum allfold_dtype {
    Int8 = 0,
    Uint8 = 1,
    Int32 = 2,
    Uint32 = 3,
    Int64 = 4,
    Uint64 = 5,
    Float16 = 6,
    Float32 = 7,
    Float64 = 8,
    Bfloat16 = 9,
    Float8E4m3 = 10,
    Float8E5m2 = 11,
    Bool = 32,
    Int16 = 33,
    Uint16 = 34,
}

#[repr(i32)]
pub enum allfold_op {
    Sum = 0,
    Prod = 1,
    Max = 2,
    Min = 3,
    Avg = 4,
    Band = 32,
    Bor = 33,
    Bxor = 34,
}

#[repr(i32)]
pub enum allfold_quantization {
    None = 0,
    Fp8Static = 1,
    Fp8PerRow = 2,
}

#[repr(i32)]
pub enum allfold_collective {
    AllReduce = 0,
    AllGather = 1,
    ReduceScatter = 2,
    Broadcast = 3,
    AlltoallTranspose = 4,
    Barrier = 5,
    AllReduceRmsNorm = 6,
    Reduce = 7,
    Gather = 8,
    Scatter = 9,
    Alltoall = 10,
    AllGatherv = 11,
    Alltoallv = 12,
    SendReceive = 13,
}

#[repr(i32)]
pub enum allfold_backend {
    Host = 0,
    Cuda = 1,
    Nccl = 2,
    Ucx = 3,
}

#[repr(i32)]
pub enum allfold_algorithm {
    OneShot = 0,
    TwoShot = 1,
    Chunked = 2,
    Delegated = 3,
    Ordered = 4,
    TwoLevel = 5,
}

#[repr(i32)]
pub enum allfold_log_level {
    Error = 1,
    Warn = 2,
    Info = 3,
    Debug = 4,
}

pub struct allfold_buffer;
pub struct allfold_comm;
pub struct allfold_config;
pub struct allfold_error;
pub struct allfold_graph;
pub struct allfold_report;
pub struct allfold_request;
pub struct allfold_stream;

#[repr(C)]
pub struct allfold_unique_id {
    pub bytes: [u8; ALLFOLD_UNIQUE_ID_SIZE],
}

#[repr(C)]
pub struct allfold_route {
    pub backend: allfold_backend,
    pub algorithm: allfold_algorithm,
    pub reason: *const c_char,
}

#[repr(C)]
pub struct allfold_message {
    pub data: *mut c_void,
    pub count: u64,
    pub dtype: allfold_dtype,
    pub peer: i32,
}

#[repr(C)]
pub struct allfold_norm {
    pub size: size_t,
    pub weight: *const c_void,
    pub weight_dtype: allfold_dtype,
    pub weight_offset: f32,
    pub epsilon: f32,
    pub quantization: allfold_quantization,
    pub quantized_output: *mut c_void,
    pub scales: *mut f32,
}

pub type allfold_log_callback = Option<
    unsafe extern "C" fn(context: *mut c_void, level: allfold_log_level, message: *const c_char),
>;
pub type allfold_interrupt_callback = Option<unsafe extern "C" fn(context: *mut c_void) -> bool>;

// The structs without fields are opaque, and only pointers to them cross.
#[allow(improper_ctypes)]
extern "C" {
    pub fn allfold_version() -> u32;
    pub fn allfold_error_get_code(error: *const allfold_error) -> allfold_error_code;
    pub fn allfold_error_get_message(error: *const allfold_error) -> *const c_char;
    pub fn allfold_error_get_rank(error: *const allfold_error) -> i32;
    pub fn allfold_error_free(error: *mut allfold_error);
    pub fn allfold_dtype_get_size(dtype: allfold_dtype) -> size_t;
    pub fn allfold_dtype_opaque(name: *const c_char) -> allfold_dtype;
    pub fn allfold_dtype_with_shape(
        dtype: allfold_dtype,
        shape: *const u64,
        dimensions: size_t,
    ) -> allfold_dtype;
    pub fn allfold_backend_get_name(backend: allfold_backend) -> *const c_char;
    pub fn allfold_algorithm_get_name(algorithm: allfold_algorithm) -> *const c_char;
    pub fn allfold_device_count() -> i32;
    pub fn allfold_config_new(config: *mut *mut allfold_config) -> *mut allfold_error;
    pub fn allfold_config_set_device(
        config: *mut allfold_config,
        device: i32,
    ) -> *mut allfold_error;
    pub fn allfold_config_set_option(
        config: *mut allfold_config,
        name: *const c_char,
        value: *const c_char,
    ) -> *mut allfold_error;
    pub fn allfold_config_set_log_callback(
        config: *mut allfold_config,
        callback: allfold_log_callback,
        context: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_config_set_interrupt_callback(
        config: *mut allfold_config,
        callback: allfold_interrupt_callback,
        context: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_config_free(config: *mut allfold_config);
    pub fn allfold_unique_id_generate(
        address: *const c_char,
        id: *mut allfold_unique_id,
    ) -> *mut allfold_error;
    pub fn allfold_comm_new(
        id: *const allfold_unique_id,
        rank: i32,
        world_size: i32,
        config: *const allfold_config,
        comm: *mut *mut allfold_comm,
    ) -> *mut allfold_error;
    pub fn allfold_comm_new_from_address(
        host: *const c_char,
        port: u16,
        rank: i32,
        world_size: i32,
        config: *const allfold_config,
        comm: *mut *mut allfold_comm,
    ) -> *mut allfold_error;
    pub fn allfold_comm_new_from_env(
        config: *const allfold_config,
        comm: *mut *mut allfold_comm,
    ) -> *mut allfold_error;
    pub fn allfold_comm_new_group(
        parent: *mut allfold_comm,
        ranks: *const i32,
        rank_count: size_t,
        config: *const allfold_config,
        group: *mut *mut allfold_comm,
    ) -> *mut allfold_error;
    pub fn allfold_comm_new_from_survivors(
        failed: *mut allfold_comm,
        config: *const allfold_config,
        comm: *mut *mut allfold_comm,
    ) -> *mut allfold_error;
    pub fn allfold_comm_free(comm: *mut allfold_comm);
    pub fn allfold_comm_get_rank(comm: *const allfold_comm) -> i32;
    pub fn allfold_comm_get_world_size(comm: *const allfold_comm) -> i32;
    pub fn allfold_comm_get_device(comm: *const allfold_comm) -> i32;
    pub fn allfold_comm_get_parent_rank(
        comm: *const allfold_comm,
        rank: i32,
        parent_rank: *mut i32,
    ) -> *mut allfold_error;
    pub fn allfold_comm_translate_rank(
        comm: *const allfold_comm,
        rank: i32,
        other: *const allfold_comm,
        other_rank: *mut i32,
    ) -> *mut allfold_error;
    pub fn allfold_comm_all_reduce(
        comm: *mut allfold_comm,
        input: *const c_void,
        count: u64,
        dtype: allfold_dtype,
        op: allfold_op,
        stream: uintptr_t,
        output: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_comm_all_reduce_rms_norm(
        comm: *mut allfold_comm,
        input: *const c_void,
        residual: *const c_void,
        weight: *const c_void,
        rows: u64,
        hidden_size: u64,
        dtype: allfold_dtype,
        epsilon: f32,
        stream: uintptr_t,
        output: *mut c_void,
        residual_output: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_comm_all_reduce_norm(
        comm: *mut allfold_comm,
        input: *const c_void,
        residual: *const c_void,
        norm: *const allfold_norm,
        rows: u64,
        hidden_size: u64,
        dtype: allfold_dtype,
        stream: uintptr_t,
        output: *mut c_void,
        residual_output: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_comm_all_gather(
        comm: *mut allfold_comm,
        input: *const c_void,
        count: u64,
        dtype: allfold_dtype,
        stream: uintptr_t,
        output: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_comm_reduce_scatter(
        comm: *mut allfold_comm,
        input: *const c_void,
        count: u64,
        dtype: allfold_dtype,
        op: allfold_op,
        stream: uintptr_t,
        output: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_comm_broadcast(
        comm: *mut allfold_comm,
        input: *const c_void,
        count: u64,
        dtype: allfold_dtype,
        root: i32,
        stream: uintptr_t,
        output: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_comm_reduce(
        comm: *mut allfold_comm,
        input: *const c_void,
        count: u64,
        dtype: allfold_dtype,
        op: allfold_op,
        root: i32,
        stream: usize,
        output: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_comm_gather(
        comm: *mut allfold_comm,
        input: *const c_void,
        count: u64,
        dtype: allfold_dtype,
        root: i32,
        stream: usize,
        output: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_comm_scatter(
        comm: *mut allfold_comm,
        input: *const c_void,
        count: u64,
        dtype: allfold_dtype,
        root: i32,
        stream: usize,
        output: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_comm_alltoall(
        comm: *mut allfold_comm,
        input: *const c_void,
        count: u64,
        dtype: allfold_dtype,
        stream: usize,
        output: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_comm_all_gatherv(
        comm: *mut allfold_comm,
        input: *const c_void,
        counts: *const u64,
        dtype: allfold_dtype,
        stream: uintptr_t,
        output: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_comm_alltoallv(
        comm: *mut allfold_comm,
        input: *const c_void,
        input_counts: *const u64,
        output_counts: *const u64,
        dtype: allfold_dtype,
        stream: uintptr_t,
        output: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_comm_alltoall_transpose(
        comm: *mut allfold_comm,
        input: *const c_void,
        rows: u64,
        columns: u64,
        dtype: allfold_dtype,
        stream: uintptr_t,
        output: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_comm_barrier(comm: *mut allfold_comm, stream: uintptr_t) -> *mut allfold_error;
    pub fn allfold_comm_send(
        comm: *mut allfold_comm,
        input: *const c_void,
        count: u64,
        dtype: allfold_dtype,
        peer: i32,
        stream: uintptr_t,
    ) -> *mut allfold_error;
    pub fn allfold_comm_receive(
        comm: *mut allfold_comm,
        count: u64,
        dtype: allfold_dtype,
        peer: i32,
        stream: uintptr_t,
        output: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_comm_send_receive(
        comm: *mut allfold_comm,
        sends: *const allfold_message,
        send_count: size_t,
        receives: *const allfold_message,
        receive_count: size_t,
        stream: uintptr_t,
    ) -> *mut allfold_error;
    pub fn allfold_request_new(
        comm: *mut allfold_comm,
        sends: *const allfold_message,
        send_count: size_t,
        receives: *const allfold_message,
        receive_count: size_t,
        stream: uintptr_t,
        request: *mut *mut allfold_request,
    ) -> *mut allfold_error;
    pub fn allfold_request_wait(
        request: *mut allfold_request,
        timeout_ms: i64,
        done: *mut bool,
    ) -> *mut allfold_error;
    pub fn allfold_request_join(
        request: *mut allfold_request,
        stream: uintptr_t,
    ) -> *mut allfold_error;
    pub fn allfold_request_free(request: *mut allfold_request);
    pub fn allfold_comm_check(comm: *const allfold_comm) -> *mut allfold_error;
    pub fn allfold_comm_wait(
        comm: *const allfold_comm,
        stream: uintptr_t,
        timeout_ms: i64,
        done: *mut bool,
    ) -> *mut allfold_error;
    pub fn allfold_comm_abort(comm: *mut allfold_comm, reason: *const c_char);
    pub fn allfold_comm_shutdown(comm: *mut allfold_comm) -> *mut allfold_error;
    pub fn allfold_comm_restart(comm: *mut allfold_comm) -> *mut allfold_error;
    pub fn allfold_comm_shutdown_groups(comm: *mut allfold_comm) -> *mut allfold_error;
    pub fn allfold_comm_restart_groups(comm: *mut allfold_comm) -> *mut allfold_error;
    pub fn allfold_comm_is_shut_down(comm: *const allfold_comm) -> bool;
    pub fn allfold_comm_begin_capture_scope(comm: *mut allfold_comm) -> *mut allfold_error;
    pub fn allfold_comm_end_capture_scope(comm: *mut allfold_comm) -> *mut allfold_error;
    pub fn allfold_comm_cancel_capture_scope(comm: *mut allfold_comm);
    pub fn allfold_comm_register_buffer(
        comm: *mut allfold_comm,
        data: *const c_void,
        size: size_t,
    ) -> *mut allfold_error;
    pub fn allfold_comm_unregister_buffer(
        comm: *mut allfold_comm,
        data: *const c_void,
    ) -> *mut allfold_error;
    pub fn allfold_comm_clear_captures(comm: *mut allfold_comm) -> *mut allfold_error;
    pub fn allfold_comm_get_route(
        comm: *const allfold_comm,
        collective: allfold_collective,
        count: u64,
        dtype: allfold_dtype,
        route: *mut allfold_route,
    ) -> *mut allfold_error;
    pub fn allfold_comm_get_counters(
        comm: *const allfold_comm,
        backend: allfold_backend,
        algorithm: allfold_algorithm,
        calls: *mut u64,
        bytes: *mut u64,
    ) -> *mut allfold_error;
    pub fn allfold_comm_get_direct_calls(
        comm: *const allfold_comm,
        calls: *mut u64,
    ) -> *mut allfold_error;
    pub fn allfold_comm_get_wait_time(
        comm: *const allfold_comm,
        peer: i32,
        nanoseconds: *mut u64,
    ) -> *mut allfold_error;
    pub fn allfold_buffer_new(
        device: i32,
        size: size_t,
        buffer: *mut *mut allfold_buffer,
    ) -> *mut allfold_error;
    pub fn allfold_buffer_new_symmetric(
        comm: *mut allfold_comm,
        size: size_t,
        buffer: *mut *mut allfold_buffer,
    ) -> *mut allfold_error;
    pub fn allfold_buffer_get_data(buffer: *const allfold_buffer) -> *mut c_void;
    pub fn allfold_buffer_get_size(buffer: *const allfold_buffer) -> size_t;
    pub fn allfold_buffer_write(
        buffer: *mut allfold_buffer,
        offset: size_t,
        source: *const c_void,
        size: size_t,
        stream: uintptr_t,
    ) -> *mut allfold_error;
    pub fn allfold_buffer_read(
        buffer: *const allfold_buffer,
        offset: size_t,
        size: size_t,
        stream: uintptr_t,
        destination: *mut c_void,
    ) -> *mut allfold_error;
    pub fn allfold_buffer_free(buffer: *mut allfold_buffer);
    pub fn allfold_stream_new(device: i32, stream: *mut *mut allfold_stream) -> *mut allfold_error;
    pub fn allfold_stream_get_handle(stream: *const allfold_stream) -> uintptr_t;
    pub fn allfold_stream_wait(stream: *const allfold_stream) -> *mut allfold_error;
    pub fn allfold_stream_begin_capture(stream: *mut allfold_stream) -> *mut allfold_error;
    pub fn allfold_stream_end_capture(
        stream: *mut allfold_stream,
        graph: *mut *mut allfold_graph,
    ) -> *mut allfold_error;
    pub fn allfold_stream_free(stream: *mut allfold_stream);
    pub fn allfold_graph_launch(graph: *mut allfold_graph, stream: uintptr_t)
        -> *mut allfold_error;
    pub fn allfold_graph_free(graph: *mut allfold_graph);
    pub fn allfold_report_new(report: *mut *mut allfold_report) -> *mut allfold_error;
    pub fn allfold_report_get_text(report: *const allfold_report) -> *const c_char;
    pub fn allfold_report_free(report: *mut allfold_report);
}
