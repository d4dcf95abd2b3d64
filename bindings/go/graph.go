package allfold

import (
	"cmp"
	"runtime"
	"slices"

	"allfold/internal/capi"
)

// Graph is a captured CUDA graph.
type Graph struct {
	handle   handle
	comms    []*Comm
	operands []operand // One for each allocation that it uses.
}

func (g *Graph) needs(comm *Comm, operands []operand) {
	if !slices.Contains(g.comms, comm) {
		g.comms = append(g.comms, comm)
	}
	for _, added := range operands {
		same := func(known operand) bool { return known.memory == added.memory }
		if added.memory != nil && !slices.ContainsFunc(g.operands, same) {
			g.operands = append(g.operands, added)
		}
	}
}

// Capture records the work that record puts on the stream, in place of running it. The goroutine
// stays on its thread meanwhile, for libraries that keep CUDA state there. If record fails or
// panics, the capture ends and there is no graph.
func (s *Stream) Capture(record func() error) (graph *Graph, err error) {
	if err := s.acquireOwn(); err != nil {
		return nil, err
	}
	defer s.handle.release()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := take(capi.Allfold_stream_begin_capture(s.handle.pointer)); err != nil {
		return nil, err
	}
	captured := &Graph{}
	s.setCapturing(captured)
	recorded := false
	defer func() {
		s.setCapturing(nil)
		var pointer uintptr
		err = cmp.Or(err, take(capi.Allfold_stream_end_capture(s.handle.pointer, &pointer)))
		if err != nil || !recorded {
			capi.Allfold_graph_free(pointer)
			return
		}
		captured.handle.open(pointer, capi.Allfold_graph_free)
		graph = captured
	}()
	err = record()
	recorded = true
	return nil, err
}

func (s *Stream) setCapturing(graph *Graph) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.capturing = graph
}

// Launch puts one replay on the stream. The caller orders replays with each other and with eager
// calls. It fails with [ErrClosed] if a buffer or communicator of a captured call has been closed.
func (g *Graph) Launch(stream *Stream) error {
	if g == nil || !g.handle.acquire() {
		return closed("the graph")
	}
	defer g.handle.release()
	stream, err := stream.acquire()
	if err != nil {
		return err
	}
	defer stream.handle.release()
	if acquireAll(g.operands) >= 0 {
		return closed("a buffer of the graph")
	}
	defer releaseAll(g.operands)
	return g.launchWith(g.comms, stream)
}

// launchWith launches the graph while it holds each of comms.
func (g *Graph) launchWith(comms []*Comm, stream *Stream) error {
	if len(comms) == 0 {
		return take(capi.Allfold_graph_launch(g.handle.pointer, stream.value))
	}
	if !comms[0].handle.acquire() {
		return closed("a communicator of the graph")
	}
	defer comms[0].handle.release()
	stream.note(comms[0], g.operands)
	return g.launchWith(comms[1:], stream)
}

// Close releases the graph. Replays already launched still run. Close is idempotent, accepts nil,
// and returns nil.
func (g *Graph) Close() error {
	if g != nil {
		g.handle.close()
	}
	return nil
}
