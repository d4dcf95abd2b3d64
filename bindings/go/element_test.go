package allfold_test

import (
	"math"
	"testing"

	"allfold"
)

// checkFormat compares every finite value with the format's definition, and rounds the points
// between each and the next.
func checkFormat[T interface {
	~uint16
	Float32() float32
}](t *testing.T, round func(float32) T, fractionBits, bias int) {
	valueOf := func(bits T) float64 {
		exponent, fraction := int(bits>>fractionBits), int(bits&(1<<fractionBits-1))
		if exponent > 0 {
			fraction += 1 << fractionBits
		}
		return math.Ldexp(float64(fraction), max(exponent, 1)-bias-fractionBits)
	}
	infinity := T(0x7fff) >> fractionBits << fractionBits
	for bits := T(0); bits < infinity && !t.Failed(); bits++ {
		value, middle := float32(valueOf(bits)), float32((valueOf(bits)+valueOf(bits+1))/2)
		got := [...]T{
			round(value), round(-value),
			round(math.Nextafter32(middle, 0)), round(middle),
			round(math.Nextafter32(middle, math.MaxFloat32)),
		}
		want := [...]T{bits, bits | 0x8000, bits, bits + bits&1, bits + 1}
		if got != want || bits.Float32() != value || (bits|0x8000).Float32() != -value {
			t.Errorf("%#x is %v, want %v; rounding gives %d, want %d", bits, bits.Float32(), value, got, want)
		}
	}
	equal(t, round(math.MaxFloat32), infinity)
	equal(t, round(float32(math.Inf(-1))).Float32(), float32(math.Inf(-1)))
	for _, nan := range []uint32{0x7f800001, 0x7fffffff, 0xffc00000} {
		equal(t, math.IsNaN(float64(round(math.Float32frombits(nan)).Float32())), true)
	}
}

func TestFloat16(t *testing.T)  { checkFormat(t, allfold.NewFloat16, 10, 15) }
func TestBFloat16(t *testing.T) { checkFormat(t, allfold.NewBFloat16, 7, 127) }
