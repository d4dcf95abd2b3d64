package allfold

import (
	"math"
	"strconv"

	"allfold/internal/capi"
)

// Element is the types of [Scalar] for generic code that computes. It never gains a type, so such
// code goes on compiling.
type Element interface {
	int8 | uint8 | int32 | uint32 | int64 | uint64 | Float16 | BFloat16 | float32 | float64
}

// Scalar is a type that collectives carry. It may gain types, so generic code should only pass its
// values on. For bool, [Sum] and [Max] are "or", [Prod] and [Min] are "and", and [Avg] is refused.
type Scalar interface {
	Element | bool | int16 | uint16 | Float8E4M3 | Float8E5M2
}

// NormElement is a type that the fused norm takes.
type NormElement interface{ Float16 | BFloat16 | float32 }

func dtypeOf[T Scalar]() capi.Allfold_dtype {
	switch any((*T)(nil)).(type) {
	case *int8:
		return capi.ALLFOLD_DTYPE_INT8
	case *uint8:
		return capi.ALLFOLD_DTYPE_UINT8
	case *bool:
		return capi.ALLFOLD_DTYPE_BOOL
	case *int16:
		return capi.ALLFOLD_DTYPE_INT16
	case *uint16:
		return capi.ALLFOLD_DTYPE_UINT16
	case *int32:
		return capi.ALLFOLD_DTYPE_INT32
	case *uint32:
		return capi.ALLFOLD_DTYPE_UINT32
	case *int64:
		return capi.ALLFOLD_DTYPE_INT64
	case *uint64:
		return capi.ALLFOLD_DTYPE_UINT64
	case *Float8E4M3:
		return capi.ALLFOLD_DTYPE_FLOAT8_E4M3
	case *Float8E5M2:
		return capi.ALLFOLD_DTYPE_FLOAT8_E5M2
	case *Float16:
		return capi.ALLFOLD_DTYPE_FLOAT16
	case *BFloat16:
		return capi.ALLFOLD_DTYPE_BFLOAT16
	case *float32:
		return capi.ALLFOLD_DTYPE_FLOAT32
	default:
		return capi.ALLFOLD_DTYPE_FLOAT64
	}
}

// Float16 is the bits of an IEEE 754 binary16 number. Make one with [NewFloat16]: a Go conversion
// sets the bits, not the value.
type Float16 uint16

// NewFloat16 rounds to nearest even.
func NewFloat16(value float32) Float16 {
	const (
		infinity = 0x7f800000
		tooLarge = 0x47800000 // 2^16
		normal   = 0x38800000 // 2^-14
		rebias   = (127 - 15) << 23
	)
	bits := math.Float32bits(value)
	sign, magnitude := Float16(bits>>16)&0x8000, bits&0x7fffffff
	switch {
	case magnitude > infinity:
		return sign | 0x7fff
	case magnitude >= tooLarge:
		return sign | 0x7c00
	case magnitude >= normal:
		return sign | Float16(dropBits(magnitude-rebias, 13))
	default:
		return sign | Float16(math.RoundToEven(math.Abs(float64(value))*0x1p24))
	}
}

// Float32 returns the value, exactly.
func (f Float16) Float32() float32 {
	sign, magnitude := uint32(f&0x8000)<<16, uint32(f&0x7fff)
	switch {
	case magnitude >= 0x7c00:
		magnitude = magnitude<<13 | 0x7f800000
	case magnitude >= 0x0400:
		magnitude = magnitude<<13 + (127-15)<<23
	default:
		magnitude = math.Float32bits(float32(magnitude) * 0x1p-24)
	}
	return math.Float32frombits(sign | magnitude)
}

func (f Float16) String() string { return formatFloat(f.Float32()) }

// BFloat16 is the upper 16 bits of a float32. Make one with [NewBFloat16]: a Go conversion sets the
// bits, not the value.
type BFloat16 uint16

// NewBFloat16 rounds to nearest even.
func NewBFloat16(value float32) BFloat16 {
	bits := math.Float32bits(value)
	if math.IsNaN(float64(value)) {
		return BFloat16(bits>>16) | 0x7fff
	}
	return BFloat16(dropBits(bits, 16))
}

// Float32 returns the value, exactly.
func (f BFloat16) Float32() float32 { return math.Float32frombits(uint32(f) << 16) }

func (f BFloat16) String() string { return formatFloat(f.Float32()) }

// dropBits shifts right and rounds to nearest even. A carry into the exponent is the right result.
func dropBits(bits uint32, count uint) uint32 {
	return (bits + 1<<(count-1) - 1 + bits>>count&1) >> count
}

func formatFloat(value float32) string { return strconv.FormatFloat(float64(value), 'g', -1, 32) }
