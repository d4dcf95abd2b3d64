package allfold

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"allfold/internal/capi"
)

// loan is memory that peers may reach directly, which must stay allocated even if it is closed.
type loan struct {
	memory  *handle
	address uintptr // What was registered, or 0 for a buffer that a capture scope saw.
}

func everyLoan(loan) bool { return true }

type loans struct {
	inScope atomic.Bool
	mutex   sync.Mutex
	list    []loan
}

// add takes a loan of memory that the caller has acquired. Registrations count; captures do not.
func (l *loans) add(item loan) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if item.address != 0 || !slices.Contains(l.list, item) {
		item.memory.retain()
		l.list = append(l.list, item)
	}
}

func (l *loans) end(match func(loan) bool) {
	var ended []*handle
	l.mutex.Lock()
	l.list = slices.DeleteFunc(l.list, func(item loan) bool {
		matched := match(item)
		if matched {
			ended = append(ended, item.memory)
		}
		return matched
	})
	l.mutex.Unlock()
	for _, memory := range ended {
		memory.release()
	}
}

// Register lets large calls on the buffer skip a staging copy. Its memory stays allocated, even if
// it is closed, until [Buffer.Unregister] or the communicator's shutdown or Close. Collective.
func (b *Buffer[T]) Register(ctx context.Context, comm *Comm) error {
	buffer := b.operand()
	if !buffer.memory.handle.acquire() {
		return closed("the buffer")
	}
	defer buffer.memory.handle.release()
	return comm.block(ctx, func(pointer uintptr) uintptr {
		failure := capi.Allfold_comm_register_buffer(pointer, buffer.address, bytesOf[T](b.length))
		if failure == 0 {
			comm.loans.add(loan{&buffer.memory.handle, buffer.address})
		}
		return failure
	})
}

// Unregister undoes one [Buffer.Register], once this rank's collectives have finished. Collective.
func (b *Buffer[T]) Unregister(ctx context.Context, comm *Comm) error {
	address := b.operand().address
	err := comm.block(ctx, func(comm uintptr) uintptr {
		return capi.Allfold_comm_unregister_buffer(comm, address)
	})
	if err == nil {
		found := false
		comm.loans.end(func(item loan) bool {
			first := !found && item.address == address
			found = found || first
			return first
		})
	}
	return err
}

// CaptureScope runs capture, which captures graphs with [Stream.Capture], and then registers the
// buffers of their calls, so that replays skip a staging copy. It only adds speed: a graph captured
// outside a scope is right too. If capture fails or panics, nothing is registered.
//
// The buffers' memory stays allocated, even if they are closed, until [Comm.ClearCaptures] or the
// communicator's shutdown or Close. Scopes do not nest. Collective.
func (c *Comm) CaptureScope(ctx context.Context, capture func() error) error {
	if err := c.block(ctx, capi.Allfold_comm_begin_capture_scope); err != nil {
		return err
	}
	c.loans.inScope.Store(true)
	defer func() {
		c.loans.inScope.Store(false)
		// This does nothing to a scope that has ended.
		_ = c.block(context.Background(), func(comm uintptr) uintptr {
			capi.Allfold_comm_cancel_capture_scope(comm)
			return 0
		})
	}()
	if err := capture(); err != nil {
		return err
	}
	return c.block(ctx, capi.Allfold_comm_end_capture_scope)
}

// ClearCaptures undoes the registrations of all capture scopes, once this rank's collectives have
// finished. Their graphs still work. Collective.
func (c *Comm) ClearCaptures(ctx context.Context) error {
	err := c.block(ctx, capi.Allfold_comm_clear_captures)
	if err == nil {
		c.loans.end(func(item loan) bool { return item.address == 0 })
	}
	return err
}
