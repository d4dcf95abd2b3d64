package allfold

import (
	"cmp"
	"context"
	"runtime"
	"unsafe"

	"allfold/internal/capi"
)

// operand is a slice or a buffer. The zero value is an empty slice.
type operand struct {
	address  uintptr
	length   int
	memory   *memory        // Nil for a slice.
	goMemory unsafe.Pointer // Keeps a slice's elements alive.
}

func sliceOperand[T Scalar](slice []T) operand {
	data := unsafe.Pointer(unsafe.SliceData(slice))
	// A stack may move, so the slice must be on the heap before its address is taken. This
	// assignment never happens, but makes the compiler put it there, as for a system call.
	if capi.Swig_escape_always_false {
		capi.Swig_escape_val = data
	}
	return operand{address: uintptr(data), length: len(slice), goMemory: data}
}

// acquireAll acquires every buffer and returns -1, or none and returns the index of a closed one.
func acquireAll(operands []operand) int {
	for i := range operands {
		if owner := operands[i].memory; owner != nil && !owner.handle.acquire() {
			releaseAll(operands[:i])
			return i
		}
	}
	return -1
}

func releaseAll(operands []operand) {
	for i := range operands {
		if owner := operands[i].memory; owner != nil {
			owner.handle.release()
		}
	}
}

// The places of a call's operands.
const (
	atInput = iota
	atOutput
	atResidual
	atWeight
	atResidualOutput
	atQuantizedOutput
	atScales
)

var operandNames = [...]string{
	"input", "output", "residual", "weight", "residual output", "quantized output", "scales",
}

// call is one collective, whatever its element type and its kind of memory.
type call struct {
	collective Collective
	dtype      capi.Allfold_dtype
	op         Op
	root       int
	columns    int
	epsilon    float32
	form       normForm
	onSlices   bool

	inputCounts, outputCounts []uint64 // By rank.

	peer  int // Of a single message, which is the input if it sends and else the output.
	sends bool
}

// run checks a call and makes it. Unless it fails, it allocates nothing.
func (c *Comm) run(ctx context.Context, stream *Stream, k call, operands ...operand) error {
	if c == nil || !c.handle.isOpen() {
		return closed("the communicator")
	}
	if i := acquireAll(operands); i >= 0 {
		return closed("the " + operandNames[i] + " buffer")
	}
	defer releaseAll(operands)
	if err := k.checkDevices(c, operands); err != nil {
		return err
	}
	if err := k.checkLengths(c, operands); err != nil {
		return err
	}
	// The CPU has no streams, and skipping the default one spares its ranks a shared counter.
	if stream != nil || c.device != cpuOrdinal {
		var err error
		if stream, err = stream.acquire(); err != nil {
			return err
		}
		defer stream.handle.release()
	}
	err := c.block(ctx, func(comm uintptr) uintptr {
		if c.device != cpuOrdinal {
			c.track(stream, operands)
		}
		failure := k.invoke(comm, c.worldSize, stream.Handle(), operands)
		if k.collective == CollectiveSendReceive && failure == 0 {
			c.ledger.afterBlockingCall()
		}
		return failure
	})
	for i := range operands {
		runtime.KeepAlive(operands[i].goMemory)
	}
	return err
}

// track records what a call on a GPU goes on using after it has returned.
func (c *Comm) track(stream *Stream, operands []operand) {
	stream.note(c, operands)
	if !c.loans.inScope.Load() {
		return
	}
	for i := range operands {
		if owner := operands[i].memory; owner != nil {
			c.loans.add(loan{memory: &owner.handle})
		}
	}
}

func (k *call) checkDevices(c *Comm, operands []operand) error {
	if k.onSlices && c.device != cpuOrdinal {
		return invalid("slices are on the CPU, but the communicator is on %s; "+
			"use buffers and the function whose name ends in On", c.Device())
	}
	for i := range operands {
		if owner := operands[i].memory; owner != nil && owner.device != c.device {
			return invalid("the %s is on %s, but the communicator is on %s",
				operandNames[i], deviceOf(owner.device), c.Device())
		}
	}
	return nil
}

// checkLengths refuses lengths with which the library would run past an operand, or not fill it.
func (k *call) checkLengths(c *Comm, operands []operand) error {
	if k.collective == CollectiveBarrier || k.collective == CollectiveSendReceive {
		return nil
	}
	in, out := operands[atInput].length, operands[atOutput].length
	switch k.collective {
	case CollectiveBroadcast, CollectiveReduce, CollectiveGather, CollectiveScatter:
		if c.rank != k.root { // It has one operand, whose length is the count.
			return nil
		}
	}
	switch k.collective {
	case CollectiveAllGather, CollectiveGather:
		return checkParts("output", out, "input", in, c.worldSize)
	case CollectiveReduceScatter, CollectiveScatter:
		return checkParts("input", in, "output", out, c.worldSize)
	case CollectiveAllGatherV:
		if err := checkCounts("output", out, k.outputCounts, c.worldSize); err != nil {
			return err
		}
		if own := k.outputCounts[c.rank]; own != uint64(in) {
			return invalid("the input has %d elements, but this rank's count is %d", in, own)
		}
		return nil
	case CollectiveAllToAllV:
		return cmp.Or(checkCounts("input", in, k.inputCounts, c.worldSize),
			checkCounts("output", out, k.outputCounts, c.worldSize))
	case CollectiveAllToAll:
		if in%c.worldSize != 0 {
			return invalid("the input has %d elements, which %d ranks cannot share equally",
				in, c.worldSize)
		}
	case CollectiveAllToAllTranspose, CollectiveAllReduceRMSNorm:
		if k.columns < 0 || in != k.rows(in)*k.columns {
			return invalid("the input has %d elements, which is not whole rows of %d", in, k.columns)
		}
		if k.form.given {
			return k.checkNormLengths(operands)
		}
	}
	for i := range operands {
		if i != atWeight && operands[i].length != in {
			return invalid("the %s has %d elements, but the input has %d",
				operandNames[i], operands[i].length, in)
		}
	}
	return nil
}

func checkParts(wholeName string, whole int, partName string, part, ranks int) error {
	if whole%ranks == 0 && whole/ranks == part {
		return nil
	}
	return invalid("the %s has %d elements, but must have the %s's %d for each of %d ranks",
		wholeName, whole, partName, part, ranks)
}

// countsOf copies counts, so that they cannot change once they have been checked.
func countsOf(counts []int) []uint64 {
	copied := make([]uint64, len(counts))
	for rank, count := range counts {
		copied[rank] = uint64(count)
	}
	return copied
}

func checkCounts(name string, length int, counts []uint64, ranks int) error {
	if len(counts) != ranks {
		return invalid("the %s has %d counts, but needs one for each of %d ranks", name, len(counts), ranks)
	}
	left := length
	for rank, count := range counts {
		if int(count) < 0 {
			return invalid("the %s's count for rank %d is negative", name, rank)
		}
		left = max(left-int(count), -1)
	}
	if left != 0 {
		return invalid("the %s has %d elements, which is not the sum of its counts %v", name, length, counts)
	}
	return nil
}

func (k *call) rows(length int) int { return length / max(k.columns, 1) }

func (k *call) invoke(comm uintptr, ranks int, stream uintptr, operands []operand) uintptr {
	if k.collective == CollectiveBarrier {
		return capi.Allfold_comm_barrier(comm, stream)
	}
	in, out, op := &operands[atInput], &operands[atOutput], capi.Allfold_op(k.op)
	switch k.collective {
	case CollectiveAllGather:
		return capi.Allfold_comm_all_gather(
			comm, in.address, uint64(in.length), k.dtype, stream, out.address)
	case CollectiveReduceScatter:
		return capi.Allfold_comm_reduce_scatter(
			comm, in.address, uint64(out.length), k.dtype, op, stream, out.address)
	case CollectiveBroadcast:
		return capi.Allfold_comm_broadcast(
			comm, in.address, uint64(out.length), k.dtype, narrow(k.root), stream, out.address)
	case CollectiveReduce:
		return capi.Allfold_comm_reduce(
			comm, in.address, uint64(in.length), k.dtype, op, narrow(k.root), stream, out.address)
	case CollectiveGather:
		return capi.Allfold_comm_gather(
			comm, in.address, uint64(in.length), k.dtype, narrow(k.root), stream, out.address)
	case CollectiveScatter:
		return capi.Allfold_comm_scatter(
			comm, in.address, uint64(out.length), k.dtype, narrow(k.root), stream, out.address)
	case CollectiveAllToAll:
		return capi.Allfold_comm_alltoall(
			comm, in.address, uint64(in.length/ranks), k.dtype, stream, out.address)
	case CollectiveAllGatherV:
		return capi.Allfold_comm_all_gatherv(
			comm, in.address, &k.outputCounts[0], k.dtype, stream, out.address)
	case CollectiveAllToAllV:
		return capi.Allfold_comm_alltoallv(
			comm, in.address, &k.inputCounts[0], &k.outputCounts[0], k.dtype, stream, out.address)
	case CollectiveSendReceive:
		if k.sends {
			return capi.Allfold_comm_send(
				comm, in.address, uint64(in.length), k.dtype, narrow(k.peer), stream)
		}
		return capi.Allfold_comm_receive(
			comm, uint64(out.length), k.dtype, narrow(k.peer), stream, out.address)
	case CollectiveAllToAllTranspose:
		return capi.Allfold_comm_alltoall_transpose(
			comm, in.address, uint64(k.rows(in.length)), uint64(k.columns), k.dtype, stream, out.address)
	case CollectiveAllReduceRMSNorm:
		if k.form.given {
			return k.invokeNorm(comm, stream, operands)
		}
		return capi.Allfold_comm_all_reduce_rms_norm(
			comm, in.address, operands[atResidual].address, operands[atWeight].address,
			uint64(k.rows(in.length)), uint64(k.columns), k.dtype, k.epsilon, stream,
			out.address, operands[atResidualOutput].address)
	default:
		return capi.Allfold_comm_all_reduce(
			comm, in.address, uint64(in.length), k.dtype, op, stream, out.address)
	}
}
