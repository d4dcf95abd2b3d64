//! The way that calls take, and what a communicator has counted.

use std::fmt;
use std::ptr::null;
use std::time::Duration;

use crate::comm::Comm;
use crate::element::DType;
use crate::error::{c_int, check, from_c_text, Result};
use crate::sys;

/// Names a collective in a [route query](Comm::route).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
#[allow(missing_docs)]
pub enum Collective {
    AllReduce = sys::ALLFOLD_COLLECTIVE_ALL_REDUCE,
    AllReduceRmsNorm = sys::ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM,
    AllGather = sys::ALLFOLD_COLLECTIVE_ALL_GATHER,
    AllGatherV = sys::ALLFOLD_COLLECTIVE_ALL_GATHERV,
    ReduceScatter = sys::ALLFOLD_COLLECTIVE_REDUCE_SCATTER,
    Broadcast = sys::ALLFOLD_COLLECTIVE_BROADCAST,
    Reduce = sys::ALLFOLD_COLLECTIVE_REDUCE,
    Gather = sys::ALLFOLD_COLLECTIVE_GATHER,
    Scatter = sys::ALLFOLD_COLLECTIVE_SCATTER,
    AllToAll = sys::ALLFOLD_COLLECTIVE_ALLTOALL,
    AllToAllV = sys::ALLFOLD_COLLECTIVE_ALLTOALLV,
    AllToAllTranspose = sys::ALLFOLD_COLLECTIVE_ALLTOALL_TRANSPOSE,
    Barrier = sys::ALLFOLD_COLLECTIVE_BARRIER,
    /// Every way of sending and receiving messages.
    SendReceive = sys::ALLFOLD_COLLECTIVE_SEND_RECEIVE,
}

/// What carries a call's data. A later C library may give one that has no constant here.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Backend(sys::allfold_backend);

impl Backend {
    /// Shared memory between CPU ranks.
    pub const HOST: Self = Self(sys::ALLFOLD_BACKEND_HOST);
    /// allfold's own kernels, over peer memory.
    pub const CUDA: Self = Self(sys::ALLFOLD_BACKEND_CUDA);
    /// NCCL.
    pub const NCCL: Self = Self(sys::ALLFOLD_BACKEND_NCCL);
    /// UCX, between CPU ranks that are on several machines or number more than 64.
    pub const UCX: Self = Self(sys::ALLFOLD_BACKEND_UCX);
}

/// How a back end carries out a call. A later C library may give one that has no constant here.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Algorithm(sys::allfold_algorithm);

impl Algorithm {
    /// One exchange: each rank receives all that its result depends on.
    pub const ONE_SHOT: Self = Self(sys::ALLFOLD_ALGORITHM_ONE_SHOT);
    /// Each rank reduces or receives one shard, then the shards are gathered.
    pub const TWO_SHOT: Self = Self(sys::ALLFOLD_ALGORITHM_TWO_SHOT);
    /// Two-shot for large messages: in place on registered memory, else staged in chunks.
    pub const CHUNKED: Self = Self(sys::ALLFOLD_ALGORITHM_CHUNKED);
    /// NCCL's own collective.
    pub const DELEGATED: Self = Self(sys::ALLFOLD_ALGORITHM_DELEGATED);
    /// NCCL moves the shards, and allfold reduces them in rank order.
    pub const ORDERED: Self = Self(sys::ALLFOLD_ALGORITHM_ORDERED);
    /// allfold reduces inside each machine, and NCCL between them.
    pub const TWO_LEVEL: Self = Self(sys::ALLFOLD_ALGORITHM_TWO_LEVEL);
}

macro_rules! show_by_name {
    ($type:ty, $get_name:path, $($style:path),*) => {$(
        impl $style for $type {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                // SAFETY: every value has a static name.
                formatter.pad(&unsafe { from_c_text($get_name(self.0)) })
            }
        }
    )*};
}

show_by_name!(Backend, sys::allfold_backend_get_name, fmt::Debug, fmt::Display);
show_by_name!(Algorithm, sys::allfold_algorithm_get_name, fmt::Debug, fmt::Display);

/// The way that a call would take.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// What carries the data.
    pub backend: Backend,
    /// How it does so.
    pub algorithm: Algorithm,
    /// Why, for people to read.
    pub reason: String,
}

/// What a rank has put on one route. A captured call counts once, however often it is replayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The number of calls.
    pub calls: u64,
    /// The bytes of their inputs.
    pub bytes: u64,
}

/// # Inspection
impl Comm {
    /// The route of a sum or copy of `count` elements, which is the same on every rank. Where input
    /// and output differ in length, `count` is that of the shorter.
    pub fn route(&self, collective: Collective, count: usize, dtype: DType) -> Result<Route> {
        let (collective, count, dtype) = (collective as i32, count as u64, dtype as i32);
        let mut route = sys::allfold_route { backend: 0, algorithm: 0, reason: null() };
        // SAFETY: the handle is valid, and on success the reason is a static string.
        let reason = unsafe {
            check(sys::allfold_comm_get_route(
                self.as_raw(),
                collective,
                count,
                dtype,
                &mut route,
            ))?;
            from_c_text(route.reason)
        };
        Ok(Route { backend: Backend(route.backend), algorithm: Algorithm(route.algorithm), reason })
    }

    /// What this rank has put on one route.
    pub fn counters(&self, backend: Backend, algorithm: Algorithm) -> Result<Counters> {
        let (comm, mut calls, mut bytes) = (self.as_raw(), 0, 0);
        // SAFETY: the handle is valid.
        unsafe {
            check(sys::allfold_comm_get_counters(
                comm,
                backend.0,
                algorithm.0,
                &mut calls,
                &mut bytes,
            ))
        }?;
        Ok(Counters { calls, bytes })
    }

    /// How many finished calls and replays ran on registered or symmetric memory, with no copy.
    pub fn direct_calls(&self) -> Result<u64> {
        let mut calls = 0;
        // SAFETY: the handle is valid.
        unsafe { check(sys::allfold_comm_get_direct_calls(self.as_raw(), &mut calls)) }?;
        Ok(calls)
    }

    /// How long this rank has waited for `peer`, in all. It grows while a wait goes on, so the peer
    /// whose figure grows fastest on most ranks is the straggler.
    pub fn wait_time(&self, peer: usize) -> Result<Duration> {
        let (peer, mut nanoseconds) = (c_int("peer", peer)?, 0);
        // SAFETY: the handle is valid.
        unsafe { check(sys::allfold_comm_get_wait_time(self.as_raw(), peer, &mut nanoseconds)) }?;
        Ok(Duration::from_nanos(nanoseconds))
    }
}
