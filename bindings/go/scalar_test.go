package allfold_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"allfold"
)

// firstTypes is a program's own copy of Element, which must go on accepting every Element.
type firstTypes interface {
	int8 | uint8 | int32 | uint32 | int64 | uint64 | allfold.Float16 | allfold.BFloat16 |
		float32 | float64
}

func twice[T firstTypes](value T) T { return 2 * value }

func sumOfDoubles[T allfold.Element](comm *allfold.Comm, value T) (T, error) {
	values := []T{twice(value)}
	err := allfold.AllReduce(background, comm, values, values, allfold.Sum)
	return values[0], err
}

func TestGenericCodeOnElement(t *testing.T) {
	joinTeam(t, 2, cpuConfig()).each(func(rank int, comm *allfold.Comm) {
		equal(t, must(sumOfDoubles(comm, int32(rank+3))), 14)
	})
}

func TestBitwiseOperators(t *testing.T) {
	comms := joinTeam(t, 3, cpuConfig())
	inputs := randomInputs(7, len(comms), 1001, func(r *rand.Rand) int16 { return int16(r.Int32()) })
	for op, reference := range map[allfold.Op]func(a, b int16) int16{
		allfold.BitAnd: func(a, b int16) int16 { return a & b },
		allfold.BitOr:  func(a, b int16) int16 { return a | b },
		allfold.BitXor: func(a, b int16) int16 { return a ^ b },
	} {
		comms.each(func(rank int, comm *allfold.Comm) {
			output := poisoned[int16](len(inputs[rank]))
			ok(t, allfold.AllReduce(background, comm, inputs[rank], output, op))
			same(t, "all-reduce", output, fold(inputs, reference))
		})
		err := allfold.AllReduce(background, comms[0], []float32{1}, []float32{1}, op)
		fails(t, err, "does not take the dtype float32", allfold.ErrInvalidArgument)
	}
}

func TestBool(t *testing.T) {
	comms := joinTeam(t, 3, cpuConfig())
	inputs := randomInputs(8, len(comms), 1001, func(r *rand.Rand) bool { return r.IntN(2) == 1 })
	for op, reference := range map[allfold.Op]func(a, b bool) bool{
		allfold.Sum:    func(a, b bool) bool { return a || b },
		allfold.Min:    func(a, b bool) bool { return a && b },
		allfold.BitXor: func(a, b bool) bool { return a != b },
	} {
		want := fold(inputs, reference)
		comms.each(func(rank int, comm *allfold.Comm) {
			var output []bool
			for _, value := range want {
				output = append(output, !value)
			}
			ok(t, allfold.AllReduce(background, comm, inputs[rank], output, op))
			same(t, "all-reduce", output, want)
		})
	}
	err := allfold.AllReduce(background, comms[0], []bool{true}, []bool{true}, allfold.Avg)
	fails(t, err, "does not take the dtype bool", allfold.ErrInvalidArgument)
}

// checkFloat8 tries every finite value, and each side of every tie, against the format's definition.
func checkFloat8[T interface {
	~uint8
	Float32() float32
}](t *testing.T, round func(float32) T, fractionBits, bias int, largest T) {
	valueOf := func(bits T) float32 {
		exponent, fraction := int(bits)>>fractionBits, int(bits)%(1<<fractionBits)
		if exponent > 0 {
			fraction += 1 << fractionBits
		}
		return float32(math.Ldexp(float64(fraction), max(exponent, 1)-bias-fractionBits))
	}
	for sign, factor := range map[T]float32{0: 1, 0x80: -1} {
		for bits := T(0); bits <= largest; bits++ {
			value, next := factor*valueOf(bits), factor*valueOf(bits+1)
			tie := (value + next) / 2
			equal(t, math.Float32bits((sign | bits).Float32()), math.Float32bits(value))
			equal(t, round(value), sign|bits)
			equal(t, round(math.Nextafter32(tie, value)), sign|bits)
			equal(t, round(tie), sign|min(bits+bits&1, largest))
			equal(t, round(math.Nextafter32(tie, next)), sign|min(bits+1, largest))
		}
		equal(t, round(factor*math.MaxFloat32), sign|largest)
		equal(t, math.IsNaN(float64((sign | 0x7f).Float32())), true)
	}
	equal(t, round(float32(math.NaN())), 0x7f)
}

func TestFloat8(t *testing.T) {
	checkFloat8(t, allfold.NewFloat8E4M3, 3, 7, 0x7e)
	checkFloat8(t, allfold.NewFloat8E5M2, 2, 15, 0x7b)
	infinity := float32(math.Inf(-1))
	equal(t, allfold.NewFloat8E4M3(infinity).String(), "-448")
	equal(t, allfold.NewFloat8E5M2(infinity).String(), "-Inf")
}
