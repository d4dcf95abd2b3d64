package allfold_test

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"
	"unsafe"

	"allfold"
)

var background = context.Background()

func checkReductions[T number](t *testing.T, comms team, draw func(*rand.Rand) T) {
	inputs := randomInputs(1, len(comms), 1001, draw)
	for op, reference := range map[allfold.Op]func(a, b T) T{
		allfold.Sum:  add[T],
		allfold.Prod: func(a, b T) T { return a * b },
		allfold.Max:  func(a, b T) T { return max(a, b) },
		allfold.Min:  func(a, b T) T { return min(a, b) },
		allfold.Avg:  add[T],
	} {
		want := fold(inputs, reference)
		for i := 0; op == allfold.Avg && i < len(want); i++ {
			want[i] /= T(len(comms))
		}
		comms.each(func(rank int, comm *allfold.Comm) {
			output := poisoned[T](len(want))
			ok(t, allfold.AllReduce(background, comm, inputs[rank], output, op))
			same(t, "all-reduce", output, want)
		})
	}
}

// small is negative half the time, which tells a signed type from an unsigned one.
func small[T number](source *rand.Rand) T { return T(source.IntN(41) - 20) }

func checkNarrowFloat[T interface {
	allfold.Float8E4M3 | allfold.Float8E5M2 | allfold.Float16 | allfold.BFloat16
	Float32() float32
}](t *testing.T, comms team, round func(float32) T) {
	wide := randomInputs(2, len(comms), 1001, func(r *rand.Rand) float32 {
		return round(normal(r)).Float32()
	})
	narrow := func(values []float32) (rounded []T) {
		for _, value := range values {
			rounded = append(rounded, round(value))
		}
		return rounded
	}
	comms.each(func(rank int, comm *allfold.Comm) {
		values := narrow(wide[rank])
		ok(t, allfold.AllReduce(background, comm, values, values, allfold.Sum))
		same(t, "all-reduce in place", values, narrow(fold(wide, add)))
	})
}

func TestAllReduceOfEveryType(t *testing.T) {
	comms := joinTeam(t, 3, cpuConfig())
	checkReductions(t, comms, small[int8])
	checkReductions(t, comms, small[uint8])
	checkReductions(t, comms, small[int16])
	checkReductions(t, comms, small[uint16])
	checkReductions(t, comms, small[int32])
	checkReductions(t, comms, small[uint32])
	checkReductions(t, comms, small[int64])
	checkReductions(t, comms, small[uint64])
	checkReductions(t, comms, normal)
	checkReductions(t, comms, (*rand.Rand).NormFloat64)
	checkNarrowFloat(t, comms, allfold.NewFloat8E4M3)
	checkNarrowFloat(t, comms, allfold.NewFloat8E5M2)
	checkNarrowFloat(t, comms, allfold.NewFloat16)
	checkNarrowFloat(t, comms, allfold.NewBFloat16)
}

type floats = *allfold.Buffer[float32]

// collective is one call in both its forms, with the result that a rank should get.
type collective struct {
	name      string
	onSlices  func(comm *allfold.Comm, input, output []float32) error
	onBuffers func(comm *allfold.Comm, stream *allfold.Stream, input, output floats) error
	want      func(inputs [][]float32, rank int) []float32
}

const columns = 5

// onRoot is nil on every rank but 1.
func onRoot[M any](comm *allfold.Comm, memory M) (none M) {
	if comm.Rank() == 1 {
		return memory
	}
	return none
}

var collectives = []collective{{
	"all-reduce",
	func(c *allfold.Comm, in, out []float32) error {
		return allfold.AllReduce(background, c, in, out, allfold.Sum)
	},
	func(c *allfold.Comm, s *allfold.Stream, in, out floats) error {
		return allfold.AllReduceOn(background, c, s, in, out, allfold.Sum)
	},
	func(inputs [][]float32, _ int) []float32 { return fold(inputs, add) },
}, {
	"all-gather",
	func(c *allfold.Comm, in, out []float32) error { return allfold.AllGather(background, c, in, out) },
	func(c *allfold.Comm, s *allfold.Stream, in, out floats) error {
		return allfold.AllGatherOn(background, c, s, in, out)
	},
	func(inputs [][]float32, _ int) []float32 { return slices.Concat(inputs...) },
}, {
	"reduce-scatter",
	func(c *allfold.Comm, in, out []float32) error {
		return allfold.ReduceScatter(background, c, in, out, allfold.Max)
	},
	func(c *allfold.Comm, s *allfold.Stream, in, out floats) error {
		return allfold.ReduceScatterOn(background, c, s, in, out, allfold.Max)
	},
	func(inputs [][]float32, rank int) []float32 {
		part := len(inputs[0]) / len(inputs)
		return fold(inputs, func(a, b float32) float32 { return max(a, b) })[rank*part:][:part]
	},
}, {
	"broadcast",
	func(c *allfold.Comm, in, out []float32) error {
		if c.Rank() != 1 {
			in = nil
		}
		return allfold.Broadcast(background, c, in, out, 1)
	},
	func(c *allfold.Comm, s *allfold.Stream, in, out floats) error {
		if c.Rank() != 1 {
			in = nil
		}
		return allfold.BroadcastOn(background, c, s, in, out, 1)
	},
	func(inputs [][]float32, _ int) []float32 { return inputs[1] },
}, {
	"reduce",
	func(c *allfold.Comm, in, out []float32) error {
		return allfold.Reduce(background, c, in, onRoot(c, out), allfold.Prod, 1)
	},
	func(c *allfold.Comm, s *allfold.Stream, in, out floats) error {
		return allfold.ReduceOn(background, c, s, in, onRoot(c, out), allfold.Prod, 1)
	},
	func(inputs [][]float32, rank int) []float32 {
		if rank != 1 {
			return poisoned[float32](1)
		}
		return fold(inputs, func(a, b float32) float32 { return a * b })
	},
}, {
	"gather",
	func(c *allfold.Comm, in, out []float32) error { return allfold.Gather(background, c, in, out, 1) },
	func(c *allfold.Comm, s *allfold.Stream, in, out floats) error {
		return allfold.GatherOn(background, c, s, in, onRoot(c, out), 1)
	},
	func(inputs [][]float32, rank int) []float32 {
		if rank != 1 {
			return poisoned[float32](1)
		}
		return slices.Concat(inputs...)
	},
}, {
	"scatter",
	func(c *allfold.Comm, in, out []float32) error {
		return allfold.Scatter(background, c, onRoot(c, in), out, 1)
	},
	func(c *allfold.Comm, s *allfold.Stream, in, out floats) error {
		return allfold.ScatterOn(background, c, s, onRoot(c, in), out, 1)
	},
	func(inputs [][]float32, rank int) []float32 {
		part := len(inputs[1]) / len(inputs)
		return inputs[1][rank*part:][:part]
	},
}, {
	"all-to-all",
	func(c *allfold.Comm, in, out []float32) error { return allfold.AllToAll(background, c, in, out) },
	func(c *allfold.Comm, s *allfold.Stream, in, out floats) error {
		return allfold.AllToAllOn(background, c, s, in, out)
	},
	func(inputs [][]float32, rank int) (output []float32) {
		part := len(inputs[0]) / len(inputs)
		for _, input := range inputs {
			output = append(output, input[rank*part:][:part]...)
		}
		return output
	},
}, {
	"transpose",
	func(c *allfold.Comm, in, out []float32) error {
		return allfold.AllToAllTranspose(background, c, in, out, columns)
	},
	func(c *allfold.Comm, s *allfold.Stream, in, out floats) error {
		return allfold.AllToAllTransposeOn(background, c, s, in, out, columns)
	},
	func(inputs [][]float32, rank int) (output []float32) {
		rows := len(inputs[0]) / columns / len(inputs)
		for row := range rows {
			for _, input := range inputs {
				output = append(output, input[(rank*rows+row)*columns:][:columns]...)
			}
		}
		return output
	},
}}

func TestCollectivesOnSlices(t *testing.T) {
	comms := joinTeam(t, 3, cpuConfig())
	for _, length := range []int{0, 3 * 7 * columns} {
		inputs := randomInputs(3, len(comms), length, normal)
		comms.each(func(rank int, comm *allfold.Comm) {
			for _, call := range collectives {
				want := call.want(inputs, rank)
				output := poisoned[float32](len(want))
				ok(t, call.onSlices(comm, inputs[rank], output))
				same(t, call.name, output, want)
			}
			ok(t, allfold.Barrier(background, comm))
		})
	}
}

// checkBuffers allocates only while no rank has work in flight, as ranks that share a GPU must.
func checkBuffers(t *testing.T, comms team, streams []*allfold.Stream) {
	device, inputs := comms[0].Device(), randomInputs(4, len(comms), len(comms)*7*columns, normal)
	for _, call := range collectives {
		var in, out []floats
		for rank := range comms {
			in = append(in, bufferOf(t, device, inputs[rank]))
			out = append(out, bufferOf(t, device, poisoned[float32](len(call.want(inputs, rank)))))
		}
		comms.each(func(rank int, comm *allfold.Comm) {
			ok(t, call.onBuffers(comm, streams[rank], in[rank], out[rank]))
			ok(t, allfold.BarrierOn(background, comm, streams[rank]))
			ok(t, comm.Wait(background, streams[rank]))
		})
		for rank := range comms {
			equal(t, must(comms[rank].Poll(streams[rank])), true)
			same(t, call.name, contents(t, streams[rank], out[rank]), call.want(inputs, rank))
		}
	}
}

func TestCollectivesOnBuffers(t *testing.T) {
	checkBuffers(t, joinTeam(t, 3, cpuConfig()), make([]*allfold.Stream, 3))
}

func TestLengthsAtTheRootAndInAllToAll(t *testing.T) {
	comm, three, four := joinTeam(t, 2, cpuConfig())[0], make([]int16, 3), make([]int16, 4)
	for text, err := range map[string]error{
		"the output has 3 elements, but the input has 4": allfold.Reduce(background, comm, four, three, allfold.Sum, 0),
		"the output has 4 elements, but must have":       allfold.Gather(background, comm, three, four, 0),
		"the input has 4 elements, but must have":        allfold.Scatter(background, comm, four, three, 0),
		"2 ranks cannot share":                           allfold.AllToAll(background, comm, three, make([]int16, 3)),
		"the output has 0 elements":                      allfold.AllToAll(background, comm, four, nil),
		"root 2 is out of range":                         allfold.Gather(background, comm, four, nil, 2),
	} {
		fails(t, err, text, allfold.ErrInvalidArgument)
	}
}

func TestAllGatherInPlaceThroughAView(t *testing.T) {
	joinTeam(t, 2, cpuConfig()).each(func(rank int, comm *allfold.Comm) {
		whole := bufferOf(t, allfold.CPU, poisoned[int32](4))
		part := must(whole.Slice(2*rank, 2*rank+2))
		ok(t, part.Write(background, nil, []int32{int32(rank), 10 + int32(rank)}))
		ok(t, allfold.AllGatherOn(background, comm, nil, part, whole))
		same(t, "all-gather", contents(t, nil, whole), []int32{0, 10, 1, 11})
		same(t, "a view's view", contents(t, nil, must(part.Slice(1, 2))), []int32{10 + int32(rank)})
	})
}

// normCase is a fused norm's inputs.
type normCase struct {
	inputs           [][]float32
	residual, weight []float32
}

const hiddenSize, epsilon = 72, 0.25

func newNormCase(ranks int) normCase {
	data := randomInputs(5, ranks+2, 3*hiddenSize, normal)
	return normCase{data[:ranks], data[ranks], data[ranks+1][:hiddenSize]}
}

func (n normCase) check(t *testing.T, output, residualOutput []float32) {
	want := fold([][]float32{fold(n.inputs, add), n.residual}, add)
	same(t, "the residual", residualOutput, want)
	for i, got := range output {
		squares := 0.0
		for _, value := range want[i-i%hiddenSize:][:hiddenSize] {
			squares += float64(value * value)
		}
		exact := float64(want[i]*n.weight[i%hiddenSize]) / math.Sqrt(squares/hiddenSize+epsilon)
		if !(math.Abs(float64(got)-exact) <= 1e-5*math.Abs(exact)) {
			t.Errorf("the norm's element %d is %v, want %v", i, got, exact)
			return
		}
	}
}

func checkNormOnBuffers(t *testing.T, comms team, streams []*allfold.Stream) {
	data, device := newNormCase(len(comms)), comms[0].Device()
	var norms []allfold.RMSNorm[floats]
	for _, input := range data.inputs {
		norms = append(norms, allfold.RMSNorm[floats]{
			Input: bufferOf(t, device, input), Residual: bufferOf(t, device, data.residual),
			Weight: bufferOf(t, device, data.weight), Epsilon: epsilon,
			Output:         bufferOf(t, device, poisoned[float32](len(input))),
			ResidualOutput: bufferOf(t, device, poisoned[float32](len(input))),
		})
	}
	comms.each(func(rank int, comm *allfold.Comm) {
		ok(t, allfold.AllReduceRMSNormOn(background, comm, streams[rank], norms[rank]))
		ok(t, comm.Wait(background, streams[rank]))
	})
	for _, norm := range norms {
		data.check(t, contents(t, nil, norm.Output), contents(t, nil, norm.ResidualOutput))
	}
}

func TestAllReduceRMSNorm(t *testing.T) {
	comms, data := joinTeam(t, 2, cpuConfig()), newNormCase(2)
	comms.each(func(rank int, comm *allfold.Comm) {
		output, residual := poisoned[float32](len(data.residual)), poisoned[float32](len(data.residual))
		ok(t, allfold.AllReduceRMSNorm(background, comm, allfold.RMSNorm[[]float32]{
			Input: data.inputs[rank], Residual: data.residual, Weight: data.weight,
			Epsilon: epsilon, Output: output, ResidualOutput: residual,
		}))
		data.check(t, output, residual)
	})
	checkNormOnBuffers(t, comms, make([]*allfold.Stream, 2))
}

func TestAddressesAbove32Bits(t *testing.T) {
	comm := joinTeam(t, 1, cpuConfig())[0]
	const access, kind = syscall.PROT_READ | syscall.PROT_WRITE, syscall.MAP_PRIVATE | syscall.MAP_ANON
	mapped := must(syscall.Mmap(-1, 0, 4096, access, kind))
	defer func() { ok(t, syscall.Munmap(mapped)) }()
	address := uintptr(unsafe.Pointer(&mapped[0]))
	if address>>32 == 0 {
		t.Fatalf("the mapping is at %#x, which proves nothing", address)
	}
	copy(mapped, "abcd")
	buffer := must(allfold.UnsafeBuffer[uint8](allfold.CPU, address, 8))
	equal(t, buffer.Address(), address)
	input, output := must(buffer.Slice(0, 4)), must(buffer.Slice(4, 8))
	ok(t, allfold.AllReduceOn(background, comm, nil, input, output, allfold.Sum))
	ok(t, allfold.AllReduce(background, comm, mapped[:8], mapped[8:16], allfold.Sum))
	equal(t, string(mapped[:16]), "abcdabcdabcdabcd")
	fails(t, input.Read(background, nil, mapped[:4]), "another library", allfold.ErrInvalidArgument)
}

func TestAllReduceDoesNotAllocate(t *testing.T) {
	const runs = 50
	comms := joinTeam(t, 2, cpuConfig())
	timed, cancel := context.WithTimeout(background, patience)
	defer cancel()
	for _, ctx := range []context.Context{background, timed} {
		// The count is for the whole process, so it covers both ranks.
		comms.each(func(rank int, comm *allfold.Comm) {
			values := make([]float32, 16)
			buffer := bufferOf(t, allfold.CPU, values)
			step := func() {
				ok(t, allfold.AllReduce(ctx, comm, values, values, allfold.Sum))
				ok(t, allfold.AllReduceOn(ctx, comm, nil, buffer, buffer, allfold.Sum))
			}
			step()
			if rank == 0 {
				equal(t, testing.AllocsPerRun(runs, step), 0)
				return
			}
			for range runs + 1 {
				step()
			}
		})
	}
}

func TestSlicesLeaveTheStack(t *testing.T) {
	comm := joinTeam(t, 1, cpuConfig())[0]
	equal(t, testing.AllocsPerRun(10, func() {
		var local [4]float32
		_ = allfold.AllReduce(background, comm, local[:], local[:], allfold.Sum)
	}), 1)
}

func TestSliceOfAStructWithPointers(t *testing.T) {
	holder := &struct {
		pointer *int
		values  [2]int32
	}{new(int), [2]int32{4, 5}}
	output := poisoned[int32](2)
	ok(t, allfold.AllGather(background, joinTeam(t, 1, cpuConfig())[0], holder.values[:], output))
	same(t, "all-gather", output, []int32{4, 5})
}
