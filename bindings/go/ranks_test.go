package allfold_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"allfold"
)

// patience bounds every wait that should end at once, on a loaded machine.
const patience = 60 * time.Second

func cpuConfig() *allfold.Config { return &allfold.Config{Device: allfold.CPU, Timeout: patience} }

// must is for set-up that no test expects to fail.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// together runs body for each of count ranks at once.
func together(count int, body func(rank int)) {
	var group sync.WaitGroup
	for rank := range count {
		group.Add(1)
		go func() {
			defer group.Done()
			body(rank)
		}()
	}
	group.Wait()
}

// team is a communicator whose ranks are goroutines.
type team []*allfold.Comm

func joinTeam(t *testing.T, size int, config *allfold.Config) team {
	t.Helper()
	id, comms := must(allfold.NewUniqueID("")), make(team, size)
	t.Cleanup(comms.close)
	together(size, func(rank int) {
		var err error
		comms[rank], err = allfold.Join(background, id, rank, size, config)
		ok(t, err)
	})
	if slices.Contains(comms, nil) {
		t.FailNow()
	}
	return comms
}

func (comms team) each(body func(rank int, comm *allfold.Comm)) {
	together(len(comms), func(rank int) { body(rank, comms[rank]) })
}

func (comms team) close() { comms.each(func(_ int, comm *allfold.Comm) { comm.Close() }) }

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Error(err)
	}
}

// fails checks that err has this text in its message, and matches every target.
func fails(t *testing.T, err error, text string, targets ...error) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want one with %q", err, text)
	}
	for _, target := range targets {
		if !errors.Is(err, target) {
			t.Errorf("the error %v does not match %v", err, target)
		}
	}
}

func errOf[T any](_ T, err error) error { return err }

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got %v, want %v", got, want)
	}
}

func same[T comparable](t *testing.T, what string, got, want []T) {
	t.Helper()
	equal(t, len(got), len(want))
	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			t.Errorf("%s of %T: element %d is %v, want %v", what, got, i, got[i], want[i])
			return
		}
	}
}

// randomInputs returns one input for each rank.
func randomInputs[T any](seed uint64, ranks, length int, draw func(*rand.Rand) T) [][]T {
	source, inputs := rand.New(rand.NewPCG(seed, 0)), make([][]T, ranks)
	for rank := range inputs {
		for range length {
			inputs[rank] = append(inputs[rank], draw(source))
		}
	}
	return inputs
}

func normal(source *rand.Rand) float32 { return float32(source.NormFloat64()) }

// fold is the reference reduction: element by element, in rank order.
func fold[T any](inputs [][]T, op func(a, b T) T) []T {
	result := slices.Clone(inputs[0])
	for _, input := range inputs[1:] {
		for i := range result {
			result[i] = op(result[i], input[i])
		}
	}
	return result
}

type number interface {
	int8 | uint8 | int16 | uint16 | int32 | uint32 | int64 | uint64 | float32 | float64
}

func add[T number](a, b T) T { return a + b }

func poisoned[T number | allfold.Float8E4M3 | allfold.Float8E5M2 | allfold.Element](length int) []T {
	return slices.Repeat([]T{123}, length)
}

// checkSum checks that comm works, and has these members: each adds its own bit.
func checkSum(t *testing.T, comm *allfold.Comm, member int, members ...int) {
	t.Helper()
	got, want := []int64{1 << member}, int64(0)
	for _, member := range members {
		want += 1 << member
	}
	ok(t, allfold.AllReduce(background, comm, got, got, allfold.Sum))
	same(t, fmt.Sprint("the sum of ", members), got, []int64{want})
}

// bufferOf copies values to a new buffer, which the test closes.
func bufferOf[T allfold.Scalar](t *testing.T, device allfold.Device, values []T) *allfold.Buffer[T] {
	buffer := must(allfold.NewBuffer[T](device, len(values)))
	t.Cleanup(func() { buffer.Close() })
	ok(t, buffer.Write(background, nil, values))
	return buffer
}

func contents[T allfold.Element | allfold.Float8E4M3](t *testing.T, stream *allfold.Stream, buffer *allfold.Buffer[T]) []T {
	t.Helper()
	values := poisoned[T](buffer.Len())
	ok(t, buffer.Read(background, stream, values))
	return values
}

// started runs call in a goroutine, and gives it a moment to block. What the tests then do has the
// same outcome if the call has not begun.
func started(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	time.Sleep(30 * time.Millisecond)
	return result
}
