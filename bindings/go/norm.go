package allfold

import (
	"context"
	"sync"
	"unsafe"

	"allfold/internal/capi"
)

// Quantization says how a fused norm makes FP8 of its output. An element times its scale stands for
// that of the output.
type Quantization int32

// The kinds of quantization.
const (
	NoQuantization Quantization = 0
	// FP8Static reads one scale.
	FP8Static Quantization = 1
	// FP8PerRow writes a scale for each row: its largest magnitude over 448.
	FP8PerRow Quantization = 2
)

// Norm holds the operands of [AllReduceNorm]. A row is as long as Weight, and W is T or float32.
type Norm[T, W NormElement] struct {
	Input          []T
	Residual       []T // May be nil.
	Weight         []W
	WeightOffset   float32 // 1 for Gemma's norm.
	Epsilon        float32
	Output         []T // May be Input.
	ResidualOutput []T // May be Residual, or nil.

	Quantization    Quantization
	QuantizedOutput []Float8E4M3 // Nil without quantization, as Scales is.
	Scales          []float32
}

// NormBuffers is [Norm] for [AllReduceNormOn].
type NormBuffers[T, W NormElement] struct {
	Input, Residual        *Buffer[T]
	Weight                 *Buffer[W]
	WeightOffset, Epsilon  float32
	Output, ResidualOutput *Buffer[T]

	Quantization    Quantization
	QuantizedOutput *Buffer[Float8E4M3]
	Scales          *Buffer[float32]
}

// AllReduceNorm is [AllReduceRMSNorm] in more forms, of which all ranks must use the same:
//
//	ResidualOutput = AllReduce(Input) + Residual
//	Output = ResidualOutput / sqrt(mean(ResidualOutput²) + Epsilon) * (WeightOffset + Weight)
//	QuantizedOutput = Output / its scale
func AllReduceNorm[T, W NormElement](ctx context.Context, comm *Comm, norm Norm[T, W]) error {
	k := normCall[T](len(norm.Weight), norm.Epsilon)
	k.form = normForm{true, dtypeOf[W](), norm.WeightOffset, norm.Quantization}
	k.onSlices = true
	return comm.run(ctx, nil, k, sliceOperand(norm.Input), sliceOperand(norm.Output),
		sliceOperand(norm.Residual), sliceOperand(norm.Weight), sliceOperand(norm.ResidualOutput),
		sliceOperand(norm.QuantizedOutput), sliceOperand(norm.Scales))
}

// AllReduceNormOn is [AllReduceNorm] for buffers, on a stream.
func AllReduceNormOn[T, W NormElement](
	ctx context.Context, comm *Comm, stream *Stream, norm NormBuffers[T, W],
) error {
	k := normCall[T](norm.Weight.Len(), norm.Epsilon)
	k.form = normForm{true, dtypeOf[W](), norm.WeightOffset, norm.Quantization}
	return comm.run(ctx, stream, k, norm.Input.operand(), norm.Output.operand(),
		optional(norm.Residual), norm.Weight.operand(), optional(norm.ResidualOutput),
		optional(norm.QuantizedOutput), optional(norm.Scales))
}

func optional[T Scalar](buffer *Buffer[T]) operand {
	if buffer == nil {
		return operand{}
	}
	return buffer.operand()
}

// normForm is what a call of AllReduceNorm has beyond one of AllReduceRMSNorm.
type normForm struct {
	given        bool
	weightDtype  capi.Allfold_dtype
	weightOffset float32
	quantization Quantization
}

// checkNormLengths leaves to the library whether an operand may be absent.
func (k *call) checkNormLengths(operands []operand) error {
	in := operands[atInput].length
	for i := range operands {
		want := in
		if i == atScales && k.form.quantization == FP8Static {
			want = 1
		} else if i == atScales {
			want = k.rows(in)
		}
		absent := i > atOutput && operands[i] == operand{}
		if i != atWeight && !absent && operands[i].length != want {
			return invalid("the %s has %d elements, but must have %d",
				operandNames[i], operands[i].length, want)
		}
	}
	return nil
}

// What C is given a pointer to must be on the heap.
var norms = sync.Pool{New: func() any { return new(capi.Norm) }}

func (k *call) invokeNorm(comm, stream uintptr, operands []operand) uintptr {
	norm, _ := norms.Get().(*capi.Norm)
	defer norms.Put(norm)
	*norm = capi.Norm{
		Size:            unsafe.Sizeof(*norm),
		Weight:          operands[atWeight].address,
		WeightDtype:     int32(k.form.weightDtype),
		WeightOffset:    k.form.weightOffset,
		Epsilon:         k.epsilon,
		Quantization:    int32(k.form.quantization),
		QuantizedOutput: operands[atQuantizedOutput].address,
		Scales:          operands[atScales].address,
	}
	in := &operands[atInput]
	return capi.Allfold_comm_all_reduce_norm(comm, in.address, operands[atResidual].address, norm,
		uint64(k.rows(in.length)), uint64(k.columns), k.dtype, stream,
		operands[atOutput].address, operands[atResidualOutput].address)
}
