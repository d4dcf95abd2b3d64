//! Low-latency, deterministic collectives between processes or threads, on CPUs and CUDA GPUs.
//!
//! Each rank joins a [`Comm`], and all ranks then make the same collective calls in the same order.
//!
//! ```no_run
//! use allfold::{Comm, Config, Device, Op};
//!
//! let comm = Comm::join_env(&Config::new().device(Device::Cpu))?;
//! let mut values = [1.0, comm.rank() as f32];
//! comm.all_reduce_in_place(&mut values, Op::Sum)?;
//! # Ok::<(), allfold::Error>(())
//! ```
//!
//! Every collective has two forms. The methods of [`Comm`] take slices, serve a communicator on the
//! CPU, and return when the result is there. Those of [`OnStream`] take a [`Span`] of a [`Buffer`]
//! or of another library's memory, and serve any communicator; on a GPU they only put work on a
//! stream.
//!
//! # Memory safety
//!
//! No borrow has to outlast a call, so [`std::mem::forget`] can do no more than leak.
//!
//! - A slice is used only until its call returns. A communicator on a GPU refuses slices.
//! - A [`Request`] owns its data.
//! - A [`Buffer`] is never seen through a reference, and on a GPU dropping one waits for the device.
//!   Work that is badly ordered across streams gives wrong numbers, and nothing worse.
//! - What the crate cannot follow is `unsafe`: another library's memory and streams, launching a
//!   graph, and registering memory.
#![warn(missing_docs, missing_debug_implementations)]
#![deny(unsafe_op_in_unsafe_fn)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("allfold runs on 64-bit Linux only");

mod buffer;
mod collectives;
mod comm;
mod config;
mod element;
mod error;
mod id;
mod logger;
mod machine;
mod messages;
mod norm;
mod registration;
mod request;
mod route;
mod slices;
mod span;
mod stream;
#[rustfmt::skip]
pub mod sys;

pub use buffer::Buffer;
pub use collectives::OnStream;
pub use comm::Comm;
pub use config::Config;
pub use element::{Bf16, DType, Element, Op, F16, F8E4M3, F8E5M2};
pub use error::{Error, ErrorKind, Result};
pub use id::UniqueId;
pub use logger::LogLevel;
pub use machine::{device_count, report, version, Device};
pub use messages::Message;
pub use norm::Norm;
pub use request::Request;
pub use route::{Algorithm, Backend, Collective, Counters, Route};
pub use span::Span;
pub use stream::{Graph, Stream, StreamRef};
