//! The fused norm in all its forms.

use std::mem::size_of;
use std::ptr::null_mut;

use crate::collectives::{rows_of, OnStream};
use crate::element::{DType, Element, F8E4M3};
use crate::error::{check, Result};
use crate::span::Span;
use crate::sys;

/// The norm of [`Comm::all_reduce_norm`](crate::Comm::all_reduce_norm). The methods that end in
/// `_on` take spans in place of slices, and so serve any device.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Norm<'a> {
    weight: Span<'a>,
    weight_offset: f32,
    epsilon: f32,
    fp8: Option<(sys::allfold_quantization, Span<'a>, Span<'a>)>,
}

impl<'a> Norm<'a> {
    /// An RMS norm of rows as long as `weight`, which has their type or is `f32`.
    pub fn rms<W: Element>(weight: &'a [W], epsilon: f32) -> Self {
        Self::rms_on(Span::input(weight), epsilon)
    }

    /// Like [`rms`](Self::rms).
    pub fn rms_on(weight: Span<'a>, epsilon: f32) -> Self {
        Self { weight, weight_offset: 0.0, epsilon, fp8: None }
    }

    /// Adds this to each weight: 1 for Gemma's norm.
    pub fn weight_offset(self, weight_offset: f32) -> Self {
        Self { weight_offset, ..self }
    }

    /// Also writes the output over `scale` to `quantized`.
    pub fn static_fp8(self, quantized: &'a mut [F8E4M3], scale: &'a f32) -> Self {
        self.static_fp8_on(Span::output(quantized), Span::input(std::slice::from_ref(scale)))
    }

    /// Like [`static_fp8`](Self::static_fp8).
    pub fn static_fp8_on(self, quantized: Span<'a>, scale: Span<'a>) -> Self {
        Self { fp8: Some((sys::ALLFOLD_QUANTIZATION_FP8_STATIC, quantized, scale)), ..self }
    }

    /// Also writes each row's largest magnitude over 448 to `scales`, and the row over that to
    /// `quantized`.
    pub fn fp8_per_row(self, quantized: &'a mut [F8E4M3], scales: &'a mut [f32]) -> Self {
        self.fp8_per_row_on(Span::output(quantized), Span::output(scales))
    }

    /// Like [`fp8_per_row`](Self::fp8_per_row).
    pub fn fp8_per_row_on(self, quantized: Span<'a>, scales: Span<'a>) -> Self {
        Self { fp8: Some((sys::ALLFOLD_QUANTIZATION_FP8_PER_ROW, quantized, scales)), ..self }
    }
}

/// Later releases may add fields, so end a literal with `..Default::default()`.
impl Default for sys::allfold_norm {
    fn default() -> Self {
        // SAFETY: its fields are numbers and raw pointers.
        Self { size: size_of::<Self>(), ..unsafe { std::mem::zeroed() } }
    }
}

impl OnStream<'_> {
    /// `output` may be `input`, and `residual_output` may be `residual`. Without a residual, it
    /// gets the sum.
    pub fn all_reduce_norm(
        self,
        input: Span<'_>,
        residual: Option<Span<'_>>,
        norm: Norm<'_>,
        output: Span<'_>,
        residual_output: Option<Span<'_>>,
    ) -> Result<()> {
        let ((comm, stream), len, dtype) = (self.handles(), input.len(), input.dtype());
        let Norm { weight, weight_offset, epsilon, fp8 } = norm;
        let rows = rows_of(len, weight.len(), "weight's length")?;
        let mut packed = sys::allfold_norm {
            weight: self.operand("weight", weight, weight.dtype(), weight.len())?,
            weight_dtype: weight.dtype() as i32,
            weight_offset,
            epsilon,
            quantization: sys::ALLFOLD_QUANTIZATION_NONE,
            ..Default::default()
        };
        if let Some((quantization, quantized, scales)) = fp8 {
            let per_row = quantization == sys::ALLFOLD_QUANTIZATION_FP8_PER_ROW;
            let count = if per_row { len / weight.len() } else { 1 };
            packed.quantization = quantization;
            packed.quantized_output = self.operand("quantized", quantized, DType::F8E4M3, len)?;
            packed.scales = self.operand("scales", scales, DType::F32, count)?.cast();
        }
        let optional = |name, span: Option<Span<'_>>| {
            span.map_or(Ok(null_mut()), |span| self.operand(name, span, dtype, len))
        };
        // SAFETY: the operands are checked.
        unsafe {
            check(sys::allfold_comm_all_reduce_norm(
                comm,
                self.operand("input", input, dtype, len)?,
                optional("residual", residual)?,
                &packed,
                rows,
                weight.len() as u64,
                dtype as i32,
                stream,
                self.operand("output", output, dtype, len)?,
                optional("residual_output", residual_output)?,
            ))
        }
    }
}
