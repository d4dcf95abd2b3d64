package allfold

import (
	"context"
	"fmt"
	"sync"
)

// watcher aborts a communicator when the context of a call in flight ends.
//
// Subscribing to a context allocates, so the subscription is kept between calls, and acts only
// while there are some. A loop that passes one context therefore allocates nothing.
type watcher struct {
	mutex sync.Mutex
	done  <-chan struct{} // Identifies the subscribed context.
	stop  func() bool
	calls int // In flight with that context.
}

// begin starts watching ctx, which can end, for one call. Its result is for end.
func (w *watcher) begin(ctx context.Context, comm *Comm) (stopOwn func() bool) {
	w.mutex.Lock()
	done := ctx.Done()
	switch {
	case done == w.done:
		w.calls++
	case w.calls == 0:
		w.subscribe(ctx, comm)
		w.calls++
	default:
		stopOwn = context.AfterFunc(ctx, func() { comm.abortFor(ctx) })
	}
	w.mutex.Unlock()
	if ctx.Err() != nil {
		comm.abortFor(ctx)
	}
	return stopOwn
}

func (w *watcher) end(stopOwn func() bool) {
	if stopOwn != nil {
		stopOwn()
		return
	}
	w.mutex.Lock()
	w.calls--
	w.mutex.Unlock()
}

func (w *watcher) subscribe(ctx context.Context, comm *Comm) {
	if w.stop != nil {
		w.stop()
	}
	w.done = ctx.Done()
	w.stop = context.AfterFunc(ctx, func() {
		// The lock keeps the call from returning, so no abort follows a call that has.
		w.mutex.Lock()
		defer w.mutex.Unlock()
		if w.done == ctx.Done() && w.calls > 0 {
			comm.abortFor(ctx)
		}
	})
}

// forget ends the subscription, which would keep the communicator reachable from the context.
func (w *watcher) forget() {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.stop != nil {
		w.stop()
	}
}

func (c *Comm) abortFor(ctx context.Context) { c.Abort(reasonOf(ctx)) }

// reasonOf describes why ctx ended. Unlike the cause's Error method, Sprint cannot panic.
func reasonOf(ctx context.Context) string { return fmt.Sprint(context.Cause(ctx)) }
