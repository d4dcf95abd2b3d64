//! The collectives on slices.

use crate::collectives::OnStream;
use crate::comm::Comm;
use crate::element::{Element, Op};
use crate::error::{invalid, Result};
use crate::machine::Device;
use crate::norm::Norm;
use crate::span::Span;
use crate::stream::StreamRef;

/// # Collectives on slices
///
/// These serve a communicator on the CPU, and block. Every rank makes the same calls in the same
/// order. Counts come from the lengths, and a length that does not fit is an error. A float output
/// that a failure left incomplete is filled with NaN.
impl Comm {
    /// Reduces the ranks' inputs into every rank's `output`.
    pub fn all_reduce<T: Element>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        self.on_cpu()?.all_reduce(Span::input(input), Span::output(output), op)
    }

    /// Replaces `data` with its reduction over the ranks.
    pub fn all_reduce_in_place<T: Element>(&self, data: &mut [T], op: Op) -> Result<()> {
        let data = Span::output(data);
        self.on_cpu()?.all_reduce(data, data, op)
    }

    /// Sums `data` over the ranks, adds a residual and normalises each row, in place:
    ///
    /// ```text
    /// residual = all_reduce(data) + residual
    /// data = residual / sqrt(mean(residual^2) + epsilon) * weight
    /// ```
    ///
    /// A row is as long as `weight`, from 1 to 32,768 elements of `F16`, `Bf16` or `f32`.
    pub fn all_reduce_rms_norm<T: Element>(
        &self,
        data: &mut [T],
        residual: &mut [T],
        weight: &[T],
        epsilon: f32,
    ) -> Result<()> {
        let (data, residual) = (Span::output(data), Span::output(residual));
        let weight = Span::input(weight);
        self.on_cpu()?.all_reduce_rms_norm(data, residual, weight, epsilon, data, residual)
    }

    /// [`all_reduce_rms_norm`](Self::all_reduce_rms_norm) in more forms, of which all ranks must
    /// use the same.
    pub fn all_reduce_norm<T: Element>(
        &self,
        data: &mut [T],
        residual: Option<&mut [T]>,
        norm: Norm<'_>,
    ) -> Result<()> {
        let (data, residual) = (Span::output(data), residual.map(Span::output));
        self.on_cpu()?.all_reduce_norm(data, residual, norm, data, residual)
    }

    /// Puts each rank's `input` into every rank's `output`, in rank order.
    pub fn all_gather<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.on_cpu()?.all_gather(Span::input(input), Span::output(output))
    }

    /// Puts the `counts[r]` elements of each rank r into every rank's `output`, packed in rank
    /// order. All ranks give the same counts.
    pub fn all_gather_v<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        self.on_cpu()?.all_gather_v(Span::input(input), Span::output(output), counts)
    }

    /// Reduces the ranks' inputs, and gives rank r part r of the result.
    pub fn reduce_scatter<T: Element>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        self.on_cpu()?.reduce_scatter(Span::input(input), Span::output(output), op)
    }

    /// Copies the `data` of `root` to that of every other rank.
    pub fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.on_cpu()?.broadcast(Span::output(data), root)
    }

    /// Reduces the ranks' inputs into the `output` of `root`. The other ranks' is ignored.
    pub fn reduce<T: Element>(
        &self,
        input: &[T],
        output: Option<&mut [T]>,
        op: Op,
        root: usize,
    ) -> Result<()> {
        self.on_cpu()?.reduce(Span::input(input), output.map(Span::output), op, root)
    }

    /// Puts each rank's `input` into the `output` of `root`, in rank order. The other ranks' is
    /// ignored.
    pub fn gather<T: Element>(
        &self,
        input: &[T],
        output: Option<&mut [T]>,
        root: usize,
    ) -> Result<()> {
        self.on_cpu()?.gather(Span::input(input), output.map(Span::output), root)
    }

    /// Gives rank r part r of the `input` of `root`. The other ranks' is ignored.
    pub fn scatter<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        root: usize,
    ) -> Result<()> {
        self.on_cpu()?.scatter(input.map(Span::input), Span::output(output), root)
    }

    /// Makes part r of rank s's `input` part s of rank r's `output`. The parts are equally long.
    pub fn all_to_all<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.on_cpu()?.all_to_all(Span::input(input), Span::output(output))
    }

    /// Gives each rank r the `input_counts[r]` elements of part r of `input`, and makes the
    /// `output_counts[s]` elements from each rank s part s of `output`. The parts are packed.
    pub fn all_to_all_v<T: Element>(
        &self,
        input: &[T],
        input_counts: &[usize],
        output: &mut [T],
        output_counts: &[usize],
    ) -> Result<()> {
        let (input, output) = (Span::input(input), Span::output(output));
        self.on_cpu()?.all_to_all_v(input, input_counts, output, output_counts)
    }

    /// With W ranks, turns row-major inputs `[rows, columns]` into outputs `[rows / W, W * columns]`:
    /// rank r gets share r of every input's rows, side by side. W must divide the number of rows.
    pub fn all_to_all_transpose<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        columns: usize,
    ) -> Result<()> {
        self.on_cpu()?.all_to_all_transpose(Span::input(input), Span::output(output), columns)
    }

    /// Returns when every rank has reached it.
    pub fn barrier(&self) -> Result<()> {
        self.on_cpu()?.barrier()
    }

    pub(crate) fn on_cpu(&self) -> Result<OnStream<'_>> {
        match self.device() {
            Device::Cpu => Ok(self.on(StreamRef::DEFAULT)),
            device => Err(invalid(format!(
                "the communicator is on {device}, where calls take a stream and spans; use Comm::on"
            ))),
        }
    }
}
