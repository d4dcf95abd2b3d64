package allfold

import "math"

// Float8E4M3 is the bits of an FP8 number with 4 bits of exponent and no infinity. Make one with
// [NewFloat8E4M3]: a Go conversion sets the bits, not the value.
type Float8E4M3 uint8

// NewFloat8E4M3 rounds to nearest even. As in a reduction, what is beyond ±448 becomes ±448.
func NewFloat8E4M3(value float32) Float8E4M3 { return Float8E4M3(toFloat8(value, 3, 7, 0x7e)) }

// Float32 returns the value, exactly.
func (f Float8E4M3) Float32() float32 {
	if f&0x7f == 0x7f {
		return (Float16(f)<<8 | 0x7fff).Float32()
	}
	// The same fields in a Float16, whose bias is greater by 8.
	return (Float16(f&0x80)<<8 | Float16(f&0x7f)<<7).Float32() * 0x1p8
}

func (f Float8E4M3) String() string { return formatFloat(f.Float32()) }

// Float8E5M2 is the upper 8 bits of a [Float16]. Make one with [NewFloat8E5M2]: a Go conversion sets
// the bits, not the value.
type Float8E5M2 uint8

// NewFloat8E5M2 rounds to nearest even. As in a reduction, a finite value beyond ±57,344 becomes
// ±57,344, and an infinite one stays so.
func NewFloat8E5M2(value float32) Float8E5M2 {
	if math.IsInf(float64(value), 0) {
		return Float8E5M2(NewFloat16(value) >> 8)
	}
	return Float8E5M2(toFloat8(value, 2, 15, 0x7b))
}

// Float32 returns the value, exactly.
func (f Float8E5M2) Float32() float32 { return (Float16(f) << 8).Float32() }

func (f Float8E5M2) String() string { return formatFloat(f.Float32()) }

// toFloat8 saturates at the bits largest.
func toFloat8(value float32, fractionBits uint, bias, largest uint32) uint8 {
	bits := math.Float32bits(value)
	sign, magnitude, rebias := uint8(bits>>24)&0x80, bits&0x7fffffff, (127-bias)<<23
	switch {
	case math.IsNaN(float64(value)):
		return sign | 0x7f
	case magnitude >= rebias+1<<23:
		return sign | uint8(min(dropBits(magnitude-rebias, 23-fractionBits), largest))
	default:
		steps := math.Ldexp(math.Abs(float64(value)), int(bias)-1+int(fractionBits))
		return sign | uint8(math.RoundToEven(steps))
	}
}
