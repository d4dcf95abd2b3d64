//! The collectives on spans, which those on slices call.
//!
//! The library sees only addresses and one count. So every address comes from `OnStream::operand`,
//! which checks that its span has the device, the type and the length that the call will use. The
//! library checks the rest: ranks, operators, alignment and overlap.

use std::os::raw::c_void;
use std::ptr::null_mut;
use std::time::Duration;

use crate::comm::Comm;
use crate::element::{DType, Op};
use crate::error::{c_int, c_milliseconds, check, invalid, Result, NO_TIMEOUT};
use crate::span::Span;
use crate::stream::StreamRef;
use crate::sys;

/// A communicator's calls on a stream, from [`Comm::on`].
///
/// On a GPU a call puts its work on the stream and returns, and can be captured in a graph; a
/// failure shows at a later call or at [`wait`](Self::wait). On the CPU it blocks. Each does what
/// its namesake on [`Comm`] does. Its spans have one type, and overlap only as it states.
#[derive(Clone, Copy, Debug)]
pub struct OnStream<'a> {
    pub(crate) comm: &'a Comm,
    stream: StreamRef<'a>,
}

impl Comm {
    /// The calls that take spans and a stream.
    pub fn on<'a>(&'a self, stream: impl Into<StreamRef<'a>>) -> OnStream<'a> {
        OnStream { comm: self, stream: stream.into() }
    }
}

impl OnStream<'_> {
    /// Waits until the stream is idle. `Ok` means that the results are good, and a failure is
    /// returned at once, perhaps before the kernels have ended.
    pub fn wait(self) -> Result<()> {
        self.wait_milliseconds(NO_TIMEOUT).map(drop)
    }

    /// Like [`wait`](Self::wait), but gives `false` after `timeout`, which fails nothing.
    pub fn wait_timeout(self, timeout: Duration) -> Result<bool> {
        self.wait_milliseconds(c_milliseconds(timeout))
    }

    fn wait_milliseconds(self, timeout: i64) -> Result<bool> {
        let ((comm, stream), mut done) = (self.handles(), false);
        // SAFETY: the handles are valid.
        unsafe { check(sys::allfold_comm_wait(comm, stream, timeout, &mut done)) }?;
        Ok(done)
    }

    /// `output` may be `input`.
    pub fn all_reduce(self, input: Span<'_>, output: Span<'_>, op: Op) -> Result<()> {
        let ((comm, stream), len, dtype) = (self.handles(), input.len(), input.dtype());
        let input = self.operand("input", input, dtype, len)?;
        let output = self.operand("output", output, dtype, len)?;
        let (count, dtype, op) = (len as u64, dtype as i32, op as i32);
        // SAFETY: the operands were checked.
        unsafe {
            check(sys::allfold_comm_all_reduce(comm, input, count, dtype, op, stream, output))
        }
    }

    /// `output` may be `input`, and `residual_output` may be `residual`.
    pub fn all_reduce_rms_norm(
        self,
        input: Span<'_>,
        residual: Span<'_>,
        weight: Span<'_>,
        epsilon: f32,
        output: Span<'_>,
        residual_output: Span<'_>,
    ) -> Result<()> {
        let ((comm, stream), len, dtype) = (self.handles(), input.len(), input.dtype());
        let rows = rows_of(len, weight.len(), "weight's length")?;
        // SAFETY: the operands are checked.
        unsafe {
            check(sys::allfold_comm_all_reduce_rms_norm(
                comm,
                self.operand("input", input, dtype, len)?,
                self.operand("residual", residual, dtype, len)?,
                self.operand("weight", weight, dtype, weight.len())?,
                rows,
                weight.len() as u64,
                dtype as i32,
                epsilon,
                stream,
                self.operand("output", output, dtype, len)?,
                self.operand("residual_output", residual_output, dtype, len)?,
            ))
        }
    }

    /// `input` may be this rank's own part of `output`.
    pub fn all_gather(self, input: Span<'_>, output: Span<'_>) -> Result<()> {
        let ((comm, stream), len, dtype) = (self.handles(), input.len(), input.dtype());
        let input = self.operand("input", input, dtype, len)?;
        let output = self.operand("output", output, dtype, self.for_each_rank(len)?)?;
        let (count, dtype) = (len as u64, dtype as i32);
        // SAFETY: the operands were checked.
        unsafe { check(sys::allfold_comm_all_gather(comm, input, count, dtype, stream, output)) }
    }

    /// `input` may be this rank's own part of `output`.
    pub fn all_gather_v(self, input: Span<'_>, output: Span<'_>, counts: &[usize]) -> Result<()> {
        let ((comm, stream), dtype) = (self.handles(), input.dtype());
        let output = self.operand("output", output, dtype, self.total("counts", counts)?)?;
        let input = self.operand("input", input, dtype, counts[self.comm.rank()])?;
        let (counts, dtype) = (counts.as_ptr().cast(), dtype as i32);
        // SAFETY: the operands and the counts were checked, and a `usize` has 64 bits.
        unsafe { check(sys::allfold_comm_all_gatherv(comm, input, counts, dtype, stream, output)) }
    }

    /// `output` may be this rank's own part of `input`.
    pub fn reduce_scatter(self, input: Span<'_>, output: Span<'_>, op: Op) -> Result<()> {
        let ((comm, stream), len, dtype) = (self.handles(), output.len(), output.dtype());
        let input = self.operand("input", input, dtype, self.for_each_rank(len)?)?;
        let output = self.operand("output", output, dtype, len)?;
        let (count, dtype, op) = (len as u64, dtype as i32, op as i32);
        // SAFETY: the operands were checked.
        unsafe {
            check(sys::allfold_comm_reduce_scatter(comm, input, count, dtype, op, stream, output))
        }
    }

    /// It works in place.
    pub fn broadcast(self, data: Span<'_>, root: usize) -> Result<()> {
        let ((comm, stream), len, dtype) = (self.handles(), data.len(), data.dtype());
        let data = self.operand("data", data, dtype, len)?;
        let (count, dtype, root) = (len as u64, dtype as i32, c_int("root", root)?);
        // SAFETY: the operand was checked.
        unsafe { check(sys::allfold_comm_broadcast(comm, data, count, dtype, root, stream, data)) }
    }

    /// `output` may be `input`.
    pub fn reduce(
        self,
        input: Span<'_>,
        output: Option<Span<'_>>,
        op: Op,
        root: usize,
    ) -> Result<()> {
        let ((comm, stream), len, dtype) = (self.handles(), input.len(), input.dtype());
        let input = self.operand("input", input, dtype, len)?;
        let output = self.root_operand("output", output, dtype, len, root)?;
        let (count, dtype, op, root) = (len as u64, dtype as i32, op as i32, c_int("root", root)?);
        // SAFETY: the operands were checked.
        unsafe {
            check(sys::allfold_comm_reduce(comm, input, count, dtype, op, root, stream, output))
        }
    }

    /// The root's `input` may be its own part of `output`.
    pub fn gather(self, input: Span<'_>, output: Option<Span<'_>>, root: usize) -> Result<()> {
        let ((comm, stream), len, dtype) = (self.handles(), input.len(), input.dtype());
        let input = self.operand("input", input, dtype, len)?;
        let output = self.root_operand("output", output, dtype, self.for_each_rank(len)?, root)?;
        let (count, dtype, root) = (len as u64, dtype as i32, c_int("root", root)?);
        // SAFETY: the operands were checked.
        unsafe { check(sys::allfold_comm_gather(comm, input, count, dtype, root, stream, output)) }
    }

    /// The root's `output` may be its own part of `input`.
    pub fn scatter(self, input: Option<Span<'_>>, output: Span<'_>, root: usize) -> Result<()> {
        let ((comm, stream), len, dtype) = (self.handles(), output.len(), output.dtype());
        let input = self.root_operand("input", input, dtype, self.for_each_rank(len)?, root)?;
        let output = self.operand("output", output, dtype, len)?;
        let (count, dtype, root) = (len as u64, dtype as i32, c_int("root", root)?);
        // SAFETY: the operands were checked.
        unsafe { check(sys::allfold_comm_scatter(comm, input, count, dtype, root, stream, output)) }
    }

    /// The spans must not overlap.
    pub fn all_to_all(self, input: Span<'_>, output: Span<'_>) -> Result<()> {
        let ((comm, stream), len, dtype) = (self.handles(), input.len(), input.dtype());
        let count = rows_of(len, self.comm.world_size(), "the world size")?;
        let input = self.operand("input", input, dtype, len)?;
        let output = self.operand("output", output, dtype, len)?;
        // SAFETY: the operands were checked.
        unsafe {
            check(sys::allfold_comm_alltoall(comm, input, count, dtype as i32, stream, output))
        }
    }

    /// The spans must not overlap.
    pub fn all_to_all_v(
        self,
        input: Span<'_>,
        input_counts: &[usize],
        output: Span<'_>,
        output_counts: &[usize],
    ) -> Result<()> {
        let ((comm, stream), dtype) = (self.handles(), input.dtype());
        // SAFETY: the operands and the counts are checked, and a `usize` has 64 bits.
        unsafe {
            check(sys::allfold_comm_alltoallv(
                comm,
                self.operand("input", input, dtype, self.total("input_counts", input_counts)?)?,
                input_counts.as_ptr().cast(),
                output_counts.as_ptr().cast(),
                dtype as i32,
                stream,
                self.operand("output", output, dtype, self.total("output_counts", output_counts)?)?,
            ))
        }
    }

    /// The spans must not overlap.
    pub fn all_to_all_transpose(
        self,
        input: Span<'_>,
        output: Span<'_>,
        columns: usize,
    ) -> Result<()> {
        let ((comm, stream), len, dtype) = (self.handles(), input.len(), input.dtype());
        // SAFETY: the operands are checked.
        unsafe {
            check(sys::allfold_comm_alltoall_transpose(
                comm,
                self.operand("input", input, dtype, len)?,
                rows_of(len, columns, "the number of columns")?,
                columns as u64,
                dtype as i32,
                stream,
                self.operand("output", output, dtype, len)?,
            ))
        }
    }

    /// On a GPU, later work on the stream waits until every rank's stream has reached it.
    pub fn barrier(self) -> Result<()> {
        let (comm, stream) = self.handles();
        // SAFETY: the handles are valid.
        unsafe { check(sys::allfold_comm_barrier(comm, stream)) }
    }

    pub(crate) fn handles(self) -> (*mut sys::allfold_comm, usize) {
        (self.comm.as_raw(), self.stream.as_raw())
    }

    /// Returns the address of a span, if the call may use `len` elements of `dtype` there.
    pub(crate) fn operand(
        self,
        name: &str,
        span: Span<'_>,
        dtype: DType,
        len: usize,
    ) -> Result<*mut c_void> {
        span.check_device(name, self.comm.device())?;
        let (own_dtype, own_len) = (span.dtype(), span.len());
        if own_dtype != dtype {
            return Err(invalid(format!("{name} holds {own_dtype:?}, but must hold {dtype:?}")));
        }
        if own_len != len {
            return Err(invalid(format!("{name} has {own_len} elements, but must have {len}")));
        }
        Ok(span.as_ptr())
    }

    /// The same for a span that only the root uses.
    fn root_operand(
        self,
        name: &str,
        span: Option<Span<'_>>,
        dtype: DType,
        len: usize,
        root: usize,
    ) -> Result<*mut c_void> {
        if root != self.comm.rank() {
            return Ok(null_mut());
        }
        let span =
            span.ok_or_else(|| invalid(format!("{name} is None, but the root needs one")))?;
        self.operand(name, span, dtype, len)
    }

    fn for_each_rank(self, len: usize) -> Result<usize> {
        len.checked_mul(self.comm.world_size())
            .ok_or_else(|| invalid(format!("{len} elements for each rank overflow")))
    }

    /// Returns the sum of `counts`, if there is one for each rank.
    fn total(self, name: &str, counts: &[usize]) -> Result<usize> {
        let (len, ranks) = (counts.len(), self.comm.world_size());
        if len != ranks {
            return Err(invalid(format!("{name} has {len} counts, but there are {ranks} ranks")));
        }
        let sum = counts.iter().try_fold(0, |sum: usize, &count| sum.checked_add(count));
        sum.ok_or_else(|| invalid(format!("the sum of {name} overflows")))
    }
}

pub(crate) fn rows_of(len: usize, width: usize, name: &str) -> Result<u64> {
    if len.checked_rem(width) != Some(0) {
        return Err(invalid(format!("{name}, {width}, does not divide input's {len} elements")));
    }
    Ok((len / width) as u64)
}
