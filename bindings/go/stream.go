package allfold

import (
	"context"
	"slices"
	"sync"

	"allfold/internal/capi"
)

// Stream is a CUDA stream. Nil is the legacy default stream, and is what to pass on the CPU.
type Stream struct {
	handle handle
	value  uintptr // The cudaStream_t.
	device int32

	mutex     sync.Mutex
	comms     []*Comm // The open communicators that have put work on it.
	capturing *Graph
}

var defaultStream = UnsafeStream(0)

// NewStream makes a stream on a GPU, which does not synchronise with the default stream.
func NewStream(device Device) (*Stream, error) {
	ordinal, err := device.ordinal()
	if err != nil {
		return nil, err
	}
	var pointer uintptr
	if err := take(capi.Allfold_stream_new(ordinal, &pointer)); err != nil {
		return nil, err
	}
	s := &Stream{value: capi.Allfold_stream_get_handle(pointer), device: ordinal}
	s.handle.open(pointer, capi.Allfold_stream_free)
	return s, nil
}

// UnsafeStream wraps a cudaStream_t that another library made. The caller vouches for it, and keeps
// it alive while it is in use. Close does not destroy it, and Wait and Capture refuse it.
func UnsafeStream(handle uintptr) *Stream {
	s := &Stream{value: handle}
	s.handle.open(0, nil)
	return s
}

// Handle returns the cudaStream_t, for other libraries. It is valid until the stream is closed.
func (s *Stream) Handle() uintptr {
	if s == nil {
		return 0
	}
	return s.value
}

// Close releases the stream, as soon as no call is using it. Work already on it still runs. Close
// is idempotent, accepts nil, and returns nil.
func (s *Stream) Close() error {
	if s != nil {
		s.handle.close()
	}
	return nil
}

// Wait waits until the stream is idle. If ctx ends, the communicators that have used the stream are
// aborted, which ends their work. Only [Comm.Wait] says whether that work succeeded.
func (s *Stream) Wait(ctx context.Context) error {
	if err := s.acquireOwn(); err != nil {
		return err
	}
	defer s.handle.release()
	return s.block(ctx, s.device, func() uintptr { return capi.Allfold_stream_wait(s.handle.pointer) })
}

// acquire acquires and returns the stream that s stands for.
func (s *Stream) acquire() (*Stream, error) {
	if s == nil {
		s = defaultStream
	}
	if !s.handle.acquire() {
		return nil, closed("the stream")
	}
	return s, nil
}

func (s *Stream) acquireOwn() error {
	s, err := s.acquire()
	if err == nil && s.handle.pointer == 0 {
		s.handle.release()
		return invalid("this call needs a stream from NewStream")
	}
	return err
}

// note records that comm is putting work on the stream, with these operands.
func (s *Stream) note(comm *Comm, operands []operand) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if !slices.Contains(s.comms, comm) {
		s.comms = slices.DeleteFunc(s.comms, func(c *Comm) bool { return !c.handle.isOpen() })
		s.comms = append(s.comms, comm)
	}
	if s.capturing != nil {
		s.capturing.needs(comm, operands)
	}
}

// block makes a call that waits for the stream on a device. CUDA cannot give up such a wait, so if
// ctx ends it aborts the collectives that may be holding the stream up.
func (s *Stream) block(ctx context.Context, device int32, call func() uintptr) error {
	abort := func() {
		s.mutex.Lock()
		comms := slices.Clone(s.comms)
		s.mutex.Unlock()
		for _, comm := range comms {
			if comm.device == device {
				comm.abortFor(ctx)
			}
		}
	}
	aborted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		abort()
		close(aborted)
	})
	err := take(call())
	if stop() {
		return err
	}
	<-aborted
	return cancelled(ctx, "waiting for the stream")
}
