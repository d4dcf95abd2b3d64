package allfold

import (
	"context"
	"strings"
	"sync/atomic"

	"allfold/internal/capi"
)

// Comm is one rank's end of a set of ranks. Collective calls from several goroutines are
// serialised. Abort, Close, Err, Poll, Wait and the getters do not queue behind them.
//
// A timeout, a lost peer, an abort or a mismatched call fails it on every rank, for good: each
// later call returns the first cause. [Comm.Survivors] makes a working one from it.
type Comm struct {
	handle    handle
	rank      int
	worldSize int
	device    int32
	parent    *Comm
	family    *family

	blocked atomic.Int32    // The calls that may be waiting for a peer.
	life    context.Context // Done once Close has begun.
	endLife context.CancelCauseFunc
	freed   chan struct{}
	watcher watcher
	loans   loans
	ledger  ledger
}

func newComm(pointer uintptr, parent *Comm, kin *family) *Comm {
	c := &Comm{
		rank:      int(capi.Allfold_comm_get_rank(pointer)),
		worldSize: int(capi.Allfold_comm_get_world_size(pointer)),
		device:    capi.Allfold_comm_get_device(pointer),
		parent:    parent,
		family:    kin,
		freed:     make(chan struct{}),
	}
	c.ledger.onGPU = c.device != cpuOrdinal
	c.life, c.endLife = context.WithCancelCause(context.Background())
	c.handle.open(pointer, func(pointer uintptr) {
		c.ledger.close(func() { capi.Allfold_comm_free(pointer) })
		c.watcher.forget()
		c.loans.end(everyLoan)
		kin.remove(c)
		close(c.freed)
	})
	return c
}

// Close releases this rank's end, and needs no peer, though it may give data that is on its way a
// moment to leave. If calls are in flight it aborts the communicator and waits for them to return.
// Work already on a stream still finishes, and on the CPU requests that are not done fail. Close is
// idempotent, accepts nil, and returns nil.
func (c *Comm) Close() error {
	if c == nil || c.freed == nil {
		return nil
	}
	if c.handle.acquire() {
		// A call counts itself before it acquires the handle, so it is either refused or seen here.
		c.handle.close()
		if c.blocked.Load() > 0 {
			capi.Allfold_comm_abort(c.handle.pointer, "it was closed during a call")
		}
		c.endLife(ErrClosed)
		c.handle.release()
	}
	<-c.freed
	return nil
}

// use makes a call that returns promptly.
func (c *Comm) use(call func(comm uintptr) uintptr) error {
	if c == nil || !c.handle.acquire() {
		return closed("the communicator")
	}
	defer c.handle.release()
	return take(call(c.handle.pointer))
}

// block makes a call that may wait for peers, and aborts c if ctx ends or c is closed meanwhile.
func (c *Comm) block(ctx context.Context, call func(comm uintptr) uintptr) error {
	if c == nil {
		return closed("the communicator")
	}
	c.blocked.Add(1)
	defer c.blocked.Add(-1)
	err := c.use(func(comm uintptr) uintptr {
		if ctx.Done() != nil {
			defer c.watcher.end(c.watcher.begin(ctx, c))
		}
		return call(comm)
	})
	if err != nil && ctx.Err() != nil {
		err = blame(err, ctx.Err(), context.Cause(ctx))
	}
	if err != nil && !c.handle.isOpen() {
		err = blame(err, ErrClosed)
	}
	return err
}

// untilClosed returns a context that also ends when c is closed.
func (c *Comm) untilClosed(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(c.life, func() { cancel(ErrClosed) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// Rank returns this rank's number, or [NoRank] for nil.
func (c *Comm) Rank() int {
	if c == nil {
		return NoRank
	}
	return c.rank
}

// WorldSize returns the number of ranks, or 0 for nil.
func (c *Comm) WorldSize() int {
	if c == nil {
		return 0
	}
	return c.worldSize
}

// Device returns where the communicator's buffers live, or [Auto] for nil.
func (c *Comm) Device() Device {
	if c == nil {
		return Auto
	}
	return deviceOf(c.device)
}

// ParentRank returns the number that rank had in the communicator from which c was made, as a
// group or from survivors. Where there was none, that is rank itself.
func (c *Comm) ParentRank(rank int) (int, error) {
	result := int32(NoRank)
	err := c.use(func(comm uintptr) uintptr {
		return capi.Allfold_comm_get_parent_rank(comm, narrow(rank), &result)
	})
	return int(result), err
}

// TranslateRank returns the number in other of the member that is rank in c, or [NoRank] if it is
// not in other. The two must descend from one join.
func (c *Comm) TranslateRank(rank int, other *Comm) (int, error) {
	if other == nil || !other.handle.acquire() {
		return NoRank, closed("the other communicator")
	}
	defer other.handle.release()
	result := int32(NoRank)
	err := c.use(func(comm uintptr) uintptr {
		return capi.Allfold_comm_translate_rank(comm, narrow(rank), other.handle.pointer, &result)
	})
	return int(result), err
}

// Err returns the communicator's failure, or nil if it has had none.
func (c *Comm) Err() error { return c.use(capi.Allfold_comm_check) }

// Abort fails the communicator on every rank, which releases blocked calls and running kernels.
// The reason becomes part of their error. It does nothing to a failed or closed communicator.
func (c *Comm) Abort(reason string) {
	_ = c.use(func(comm uintptr) uintptr {
		capi.Allfold_comm_abort(comm, reasonText(reason))
		return 0
	})
}

// reasonText keeps more of a reason than the library passes on, in a form that C reads to its end.
func reasonText(reason string) string {
	return strings.ReplaceAll(reason[:min(len(reason), 4096)], "\x00", " ")
}

// Wait waits until the stream is idle, or the communicator fails. Nil means that the results are
// good. On the CPU it returns at once.
func (c *Comm) Wait(ctx context.Context, stream *Stream) error {
	stream, err := stream.acquire()
	if err != nil {
		return err
	}
	defer stream.handle.release()
	return c.block(ctx, func(comm uintptr) uintptr {
		c.ledger.collect(true)
		return capi.Allfold_comm_wait(comm, stream.value, -1, new(bool))
	})
}

// Poll is [Comm.Wait] without the waiting: it says whether the stream is idle.
func (c *Comm) Poll(stream *Stream) (done bool, err error) {
	if stream, err = stream.acquire(); err != nil {
		return false, err
	}
	defer stream.handle.release()
	err = c.use(func(comm uintptr) uintptr {
		return capi.Allfold_comm_wait(comm, stream.value, 0, &done)
	})
	return done, err
}
