package allfold_test

import (
	"context"
	"errors"
	"math"
	"runtime"
	"strings"
	"testing"
	"time"

	"allfold"
)

func TestWrongArguments(t *testing.T) {
	comms := joinTeam(t, 2, cpuConfig())
	comm, id := comms[0], must(allfold.NewUniqueID(""))
	of := func(length int) []float32 { return make([]float32, length) }
	buffer := bufferOf(t, allfold.CPU, of(4))
	onGPU := must(allfold.UnsafeBuffer[float32](allfold.CUDA(0), 1<<40, 4))
	norm := func(weight, residual, output, residualOutput int) error {
		return allfold.AllReduceRMSNorm(background, comm, allfold.RMSNorm[[]float32]{
			Input: of(4), Residual: of(residual), Weight: of(weight),
			Output: of(output), ResidualOutput: of(residualOutput),
		})
	}
	join := func(config allfold.Config) error {
		return errOf(allfold.Join(background, id, 0, 1, &config))
	}
	shared := of(5)
	for text, err := range map[string]error{
		"output has 3":          allfold.AllReduce(background, comm, of(4), of(3), allfold.Sum),
		"output has 0":          allfold.AllReduce(background, comm, of(4), nil, allfold.Sum),
		"overlap":               allfold.AllReduce(background, comm, shared[1:], shared[:4], allfold.Sum),
		"op":                    allfold.AllReduce(background, comm, of(4), of(4), 9),
		"output has 9":          allfold.AllGather(background, comm, of(4), of(9)),
		"input has 4":           allfold.ReduceScatter(background, comm, of(4), of(4), allfold.Sum),
		"input has 2":           allfold.Broadcast(background, comm, of(2), of(4), 0),
		"root":                  allfold.Broadcast(background, comm, nil, of(4), 1<<32),
		"rows of 3":             allfold.AllToAllTranspose(background, comm, of(4), of(4), 3),
		"rows of -2":            allfold.AllToAllTranspose(background, comm, of(4), of(4), -2),
		"output has 2":          allfold.AllToAllTranspose(background, comm, of(4), of(2), 2),
		"does not divide":       allfold.AllToAllTranspose(background, comm, of(4), of(4), 4),
		"rows of 0":             norm(0, 4, 4, 4),
		"residual has 2":        norm(2, 2, 4, 4),
		"output has 6":          norm(2, 4, 6, 4),
		"residual output has 1": norm(2, 4, 4, 1),
		"output is on cuda:0":   allfold.AllReduceOn(background, comm, nil, buffer, onGPU, allfold.Sum),
		"slice has 5":           buffer.Write(background, nil, of(5)),
		"slice has 3":           buffer.Read(background, nil, of(3)),
		"[2:5]":                 errOf(buffer.Slice(2, 5)),
		"[-1:2]":                errOf(buffer.Slice(-1, 2)),
		"-1 elements":           errOf(allfold.NewBuffer[int8](allfold.CPU, -1)),
		"cannot have":           errOf(allfold.NewBuffer[int64](allfold.CPU, math.MaxInt/4+2)),
		"negative":              errOf(allfold.RouteOf[int8](comm, allfold.CollectiveAllReduce, -1)),
		"NewStream":             allfold.UnsafeStream(1).Wait(background),
		"rank":                  errOf(allfold.Join(background, id, 1<<32, 1, cpuConfig())),
		`"gpu"`:                 join(allfold.Config{Device: "gpu"}),
		"timeout":               join(allfold.Config{Timeout: -time.Second}),
		`no option "x"`:         join(allfold.Config{Options: map[string]string{"x": "1"}}),
		"NUL":                   join(allfold.Config{Options: map[string]string{"token": "a\x00b"}}),
	} {
		fails(t, err, text, allfold.ErrInvalidArgument)
	}
	comms.each(func(rank int, comm *allfold.Comm) { checkSum(t, comm, rank, 0, 1) })
}

func TestClosedNilAndZeroHandles(t *testing.T) {
	open, used := joinTeam(t, 1, cpuConfig())[0], joinTeam(t, 1, cpuConfig())[0]
	var errs []error
	for _, comm := range []*allfold.Comm{used, nil, {}} {
		ok(t, errors.Join(comm.Close(), comm.Close()))
		comm.Abort("")
		errs = append(errs, comm.Err(), comm.Wait(background, nil), errOf(comm.Poll(nil)),
			allfold.Barrier(background, comm), allfold.AllGather[int8](background, comm, nil, nil),
			comm.Shutdown(background), comm.Restart(background), comm.ShutdownGroups(background),
			comm.RestartGroups(background), comm.CaptureScope(background, nil),
			comm.ClearCaptures(background), errOf(comm.Group(background, []int{0}, nil)),
			errOf(comm.Survivors(background, nil)), errOf(comm.ParentRank(0)),
			errOf(open.TranslateRank(0, comm)), errOf(comm.DirectCalls()),
			errOf(allfold.RouteOf[int8](comm, allfold.CollectiveBarrier, 0)))
	}
	whole := bufferOf(t, allfold.CPU, []float32{1})
	view := must(whole.Slice(0, 1))
	for _, buffer := range []floats{whole, view, nil, {}} {
		errs = append(errs, func() error {
			ok(t, whole.Close())
			return allfold.AllReduceOn(background, open, nil, buffer, buffer, allfold.Sum)
		}(), buffer.Read(background, nil, nil), buffer.Write(background, nil, nil),
			buffer.Register(background, open), errOf(buffer.Slice(0, 0)))
		ok(t, buffer.Close())
	}
	for _, stream := range []*allfold.Stream{allfold.UnsafeStream(1), {}} {
		ok(t, stream.Close())
		errs = append(errs, stream.Wait(background), errOf(stream.Capture(nil)),
			allfold.BarrierOn(background, open, stream), open.Wait(background, stream))
	}
	for _, graph := range []*allfold.Graph{nil, {}} {
		ok(t, graph.Close())
		errs = append(errs, graph.Launch(nil))
	}
	for _, err := range errs {
		fails(t, err, "closed", allfold.ErrClosed, allfold.ErrInvalidState)
	}
}

func TestMismatch(t *testing.T) {
	joinTeam(t, 2, cpuConfig()).each(func(rank int, comm *allfold.Comm) {
		values := make([]float32, 1+rank)
		err := allfold.AllReduce(background, comm, values, values, allfold.Sum)
		fails(t, err, "rank", allfold.ErrMismatch)
	})
	id := must(allfold.NewUniqueID(""))
	together(2, func(rank int) {
		config := cpuConfig()
		config.Deterministic = rank == 0
		_, err := allfold.Join(background, id, rank, 2, config)
		fails(t, err, "deterministic", allfold.ErrMismatch)
	})
}

func TestTimeout(t *testing.T) {
	config := &allfold.Config{Device: allfold.CPU, Timeout: 50 * time.Millisecond}
	_, err := allfold.Join(background, must(allfold.NewUniqueID("")), 0, 2, config)
	fails(t, err, "rank 1", allfold.ErrTimeout)
	equal(t, errors.Is(err, allfold.ErrAborted), false)
}

// blockingCalls each wait for rank 1, which never makes them.
var blockingCalls = map[string]func(context.Context, *allfold.Comm) error{
	"barrier": allfold.Barrier,
	"group": func(ctx context.Context, comm *allfold.Comm) error {
		return errOf(comm.Group(ctx, []int{0, 1}, nil))
	},
	"survivors": func(ctx context.Context, comm *allfold.Comm) error {
		comm.Abort("to regroup")
		return errOf(comm.Survivors(ctx, nil))
	},
	"shutdown": func(ctx context.Context, comm *allfold.Comm) error { return comm.Shutdown(ctx) },
	"shutdown of groups": func(ctx context.Context, comm *allfold.Comm) error {
		return comm.ShutdownGroups(ctx)
	},
}

func TestCancellingAbortsEveryRank(t *testing.T) {
	cause := errors.New("the request was withdrawn")
	for name, call := range blockingCalls {
		t.Run(name, func(t *testing.T) {
			comms := joinTeam(t, 2, cpuConfig())
			ctx, cancel := context.WithCancelCause(background)
			result := started(func() error { return call(ctx, comms[0]) })
			cancel(cause)
			fails(t, <-result, "rank 0", allfold.ErrAborted, context.Canceled, cause)
			// Rank 0 may have reached the first barrier, which then passes if it outruns the abort.
			err := errors.Join(allfold.Barrier(background, comms[1]), allfold.Barrier(background, comms[1]))
			fails(t, err, "rank 0", allfold.ErrAborted)
		})
	}
}

func TestClosingReleasesABlockedCall(t *testing.T) {
	for name, call := range blockingCalls {
		t.Run(name, func(t *testing.T) {
			comm := joinTeam(t, 2, cpuConfig())[0]
			result := started(func() error { return call(background, comm) })
			together(3, func(int) { ok(t, comm.Close()) })
			fails(t, <-result, "", allfold.ErrClosed)
		})
	}
}

func TestCancellingReachesACallInsideAGroup(t *testing.T) {
	comms, groups := joinTeam(t, 2, cpuConfig()), make(team, 2)
	defer groups.close()
	comms.each(func(rank int, comm *allfold.Comm) {
		groups[rank] = must(comm.Group(background, []int{0, 1}, nil))
	})
	ctx, cancel := context.WithCancel(background)
	result := started(func() error { return comms[0].ShutdownGroups(ctx) })
	// Rank 1's group refuses to shut down, which leaves rank 0 waiting inside its own.
	err := groups[1].CaptureScope(background, func() error { return comms[1].ShutdownGroups(background) })
	fails(t, err, "scope is open", allfold.ErrInvalidState)
	cancel()
	fails(t, <-result, "canceled", allfold.ErrAborted, context.Canceled)
}

func TestCancellingAJoin(t *testing.T) {
	for rank := range 2 {
		ctx, cancel := context.WithTimeout(background, 30*time.Millisecond)
		_, err := allfold.Join(ctx, must(allfold.NewUniqueID("")), rank, 2, cpuConfig())
		fails(t, err, "", allfold.ErrAborted, context.DeadlineExceeded)
		// A lone rank never waits, but its context is over all the same.
		_, err = allfold.Join(ctx, must(allfold.NewUniqueID("")), 0, 1, cpuConfig())
		fails(t, err, "", allfold.ErrAborted, context.DeadlineExceeded)
		cancel()
	}
}

func TestCancellingAQueuedCall(t *testing.T) {
	comm := joinTeam(t, 2, cpuConfig())[0]
	first, cancelFirst := context.WithCancel(background)
	defer cancelFirst()
	result := started(func() error { return allfold.Barrier(first, comm) })
	second, cancelSecond := context.WithTimeout(background, 30*time.Millisecond)
	defer cancelSecond()
	fails(t, allfold.Barrier(second, comm), "deadline", allfold.ErrAborted, context.DeadlineExceeded)
	fails(t, <-result, "deadline", allfold.ErrAborted)
}

func TestEndingAnyCallThatIsQueued(t *testing.T) {
	for name, call := range blockingCalls {
		if name == "survivors" { // It starts with an abort, so it never queues.
			continue
		}
		for _, closing := range []bool{false, true} {
			comm := joinTeam(t, 2, cpuConfig())[0]
			ctx, cancel := context.WithCancel(background)
			first := started(func() error { return allfold.Barrier(background, comm) })
			second := started(func() error { return call(ctx, comm) })
			if closing {
				ok(t, comm.Close())
				fails(t, <-second, "", allfold.ErrClosed)
				fails(t, <-first, "", allfold.ErrClosed)
			} else {
				cancel()
				fails(t, <-second, "", allfold.ErrAborted, context.Canceled)
				fails(t, <-first, "", allfold.ErrAborted)
			}
			cancel()
		}
	}
}

type brokenError struct{}

func (brokenError) Error() string { panic("no words") }

func TestAnyReasonAborts(t *testing.T) {
	for reason, heard := range map[string]string{
		"":                         "rank 0 aborted",
		"nul\x00tail":              "nul tail",
		"caf\xe9 tail":             "tail",
		"%s%n%d":                   "%s%n%d",
		strings.Repeat("€", 1<<20): "€€",
	} {
		comms := joinTeam(t, 2, cpuConfig())
		comms[0].Abort(reason)
		fails(t, allfold.Barrier(background, comms[1]), heard, allfold.ErrAborted)
	}
	comms := joinTeam(t, 2, cpuConfig())
	ctx, cancel := context.WithCancelCause(background)
	result := started(func() error { return allfold.Barrier(ctx, comms[0]) })
	cancel(brokenError{})
	fails(t, <-result, "no words", allfold.ErrAborted)
}

func TestAContextMattersOnlyDuringItsCalls(t *testing.T) {
	id := must(allfold.NewUniqueID(""))
	together(2, func(rank int) {
		ctx, cancel := context.WithCancel(background)
		comm := must(allfold.Join(ctx, id, rank, 2, cpuConfig()))
		defer comm.Close()
		ok(t, allfold.Barrier(ctx, comm))
		cancel()
		time.Sleep(time.Duration(rank) * 100 * time.Millisecond) // Rank 0 polls its flag meanwhile.
		checkSum(t, comm, rank, 0, 1)
	})
	comm := joinTeam(t, 1, cpuConfig())[0]
	ctx, cancel := context.WithCancel(background)
	ok(t, allfold.Barrier(ctx, comm))
	cancel()
	ok(t, comm.Err())
	fails(t, allfold.Barrier(ctx, comm), "canceled", allfold.ErrAborted, context.Canceled)
}

func TestMemoryOutlivesCloseAndCollectionDuringACall(t *testing.T) {
	const length = 5 << 20 // So large that freed memory is unmapped.
	comms := joinTeam(t, 2, cpuConfig())
	buffer, values := bufferOf(t, allfold.CPU, make([]int64, length)), make([]int64, length)
	result := started(func() error {
		return allfold.AllReduceOn(background, comms[0], nil, buffer, buffer, allfold.Sum)
	})
	buffer.Close()
	peer := started(func() error {
		return allfold.AllReduce(background, comms[1], values, values, allfold.Sum)
	})
	if err := <-result; errors.Is(err, allfold.ErrClosed) {
		t.Skip("the machine is so busy that the call had not begun")
	} else {
		ok(t, errors.Join(err, <-peer))
	}

	// Only the call refers to rank 0's input. If it were collected, the garbage would replace it.
	output := poisoned[int32](1 << 12)
	result = started(func() error {
		return allfold.Broadcast(background, comms[0], poisoned[int32](1<<12), output, 0)
	})
	for range 3 {
		runtime.GC()
		for range 100 {
			garbage = make([]int32, 1<<12)
		}
	}
	received := make([]int32, 1<<12)
	ok(t, errors.Join(allfold.Broadcast(background, comms[1], nil, received, 0), <-result))
	same(t, "broadcast", received, poisoned[int32](1<<12))
}

var garbage []int32

func TestCloseRacesWithEverything(t *testing.T) {
	for range 20 {
		comm := joinTeam(t, 1, cpuConfig())[0]
		buffer := bufferOf(t, allfold.CPU, []float32{1})
		ctx, cancel := context.WithCancel(background)
		calls := []func() error{
			func() error { return allfold.AllReduceOn(ctx, comm, nil, buffer, buffer, allfold.Max) },
			func() error { return allfold.Barrier(background, comm) },
			func() error { return buffer.Register(ctx, comm) },
			func() error {
				group, err := comm.Group(ctx, []int{0}, nil)
				return errors.Join(err, group.Close())
			},
			func() error { return errors.Join(comm.ShutdownGroups(ctx), comm.Err()) },
			func() error { time.Sleep(time.Millisecond); return errors.Join(comm.Close(), comm.Err()) },
			func() error { time.Sleep(time.Millisecond); cancel(); return buffer.Close() },
		}
		together(len(calls), func(i int) {
			var err error
			for n := 0; err == nil && n < 20; n++ {
				err = calls[i]()
			}
			if err != nil && !errors.Is(err, allfold.ErrClosed) && !errors.Is(err, allfold.ErrAborted) {
				t.Error(err)
			}
		})
	}
}
