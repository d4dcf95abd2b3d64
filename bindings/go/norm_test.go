package allfold_test

import (
	"testing"

	"allfold"
)

func halves(values ...float32) []allfold.BFloat16 {
	converted := make([]allfold.BFloat16, len(values))
	for i, value := range values {
		converted[i] = allfold.NewBFloat16(value)
	}
	return converted
}

// The rows' sums are (3, -3) and (0, 0), so with an epsilon of 7 the first is divided by 4.
func TestAllReduceNorm(t *testing.T) {
	type norm = allfold.Norm[allfold.BFloat16, float32]
	joinTeam(t, 2, cpuConfig()).each(func(_ int, comm *allfold.Comm) {
		given := norm{
			Input: halves(1.5, -1.5, 0, 0), Weight: []float32{6, 13}, WeightOffset: 1, Epsilon: 7,
			Output: halves(9, 9, 9, 9), Quantization: allfold.FP8PerRow,
			QuantizedOutput: []allfold.Float8E4M3{9, 9, 9, 9}, Scales: poisoned[float32](2),
		}
		ok(t, allfold.AllReduceNorm(background, comm, given))
		same(t, "the output", given.Output, halves(5.25, -10.5, 0, 0))
		same(t, "the scales", given.Scales, []float32{10.5 / 448, 1.0 / (448 * 512)})
		same(t, "the codes", given.QuantizedOutput, []allfold.Float8E4M3{0x76, 0xfe, 0, 0})

		for text, change := range map[string]func(*norm){
			"scales has 2 elements, but must have 1": func(n *norm) { n.Quantization = allfold.FP8Static },
			"residual has 0 elements":                func(n *norm) { n.Residual = halves() },
			"quantized output has 3":                 func(n *norm) { n.QuantizedOutput = n.QuantizedOutput[1:] },
			"scales is NULL":                         func(n *norm) { n.Scales = nil },
			"quantization":                           func(n *norm) { n.Quantization = 3 },
		} {
			wrong := given
			change(&wrong)
			fails(t, allfold.AllReduceNorm(background, comm, wrong), text, allfold.ErrInvalidArgument)
		}

		data := bufferOf(t, allfold.CPU, []float32{1, -1})
		residual := bufferOf(t, allfold.CPU, []float32{1, -1})
		codes := bufferOf(t, allfold.CPU, []allfold.Float8E4M3{9, 9})
		ok(t, allfold.AllReduceNormOn(background, comm, nil, allfold.NormBuffers[float32, float32]{
			Input: data, Residual: residual, Weight: bufferOf(t, allfold.CPU, []float32{4, 800}),
			Epsilon: 7, Output: data, ResidualOutput: residual, Quantization: allfold.FP8Static,
			QuantizedOutput: codes, Scales: bufferOf(t, allfold.CPU, []float32{0.75}),
		}))
		same(t, "the residual", contents(t, nil, residual), []float32{3, -3})
		same(t, "the output", contents(t, nil, data), []float32{3, -600})
		same(t, "the codes", contents(t, nil, codes), []allfold.Float8E4M3{0x48, 0xfe})
	})
}
