package allfold

import "sync/atomic"

// handle owns a C object, and frees it once it is closed and no one is using it. The zero value is
// closed.
type handle struct {
	state   atomic.Int64 // Twice the number of users, plus one while it is open.
	pointer uintptr
	free    func(pointer uintptr) // Nil for an object that is someone else's.
}

func (h *handle) open(pointer uintptr, free func(uintptr)) {
	h.pointer, h.free = pointer, free
	h.state.Store(1)
}

func (h *handle) isOpen() bool { return h.state.Load()&1 == 1 }

// acquire keeps the object alive until release, and fails if it is closed.
func (h *handle) acquire() bool {
	for {
		state := h.state.Load()
		if state&1 == 0 {
			return false
		}
		if h.state.CompareAndSwap(state, state+2) {
			return true
		}
	}
}

// retain is acquire for a caller that has already acquired the handle, so it cannot fail.
func (h *handle) retain() { h.state.Add(2) }

func (h *handle) release() {
	if h.state.Add(-2) == 0 && h.free != nil {
		h.free(h.pointer)
	}
}

// close refuses new users. The last one to leave, who may be the caller, frees the object.
func (h *handle) close() {
	if h.acquire() {
		h.state.And(^1)
		h.release()
	}
}
