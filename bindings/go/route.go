package allfold

import (
	"time"

	"allfold/internal/capi"
)

// Collective names a collective in [RouteOf].
type Collective int32

// The collectives.
const (
	CollectiveAllReduce Collective = iota
	CollectiveAllGather
	CollectiveReduceScatter
	CollectiveBroadcast
	CollectiveAllToAllTranspose
	CollectiveBarrier
	CollectiveAllReduceRMSNorm
	CollectiveReduce
	CollectiveGather
	CollectiveScatter
	CollectiveAllToAll
	CollectiveAllGatherV
	CollectiveAllToAllV
	CollectiveSendReceive // Every way of sending and receiving messages.
)

// Backend is what carries a call's data.
type Backend int32

// The back ends.
const (
	BackendHost Backend = iota // Shared memory between CPU ranks.
	BackendCUDA                // allfold's own kernels, over peer memory.
	BackendNCCL
	BackendUCX // Between CPU ranks that are on several machines, or number more than 64.
)

func (b Backend) String() string { return capi.Allfold_backend_get_name(capi.Allfold_backend(b)) }

// Algorithm is how a back end carries out a call.
type Algorithm int32

// The algorithms.
const (
	AlgorithmOneShot   Algorithm = iota // One exchange.
	AlgorithmTwoShot                    // Each rank reduces a shard, then the shards are gathered.
	AlgorithmChunked                    // Two-shot for large messages.
	AlgorithmDelegated                  // NCCL's own collective.
	AlgorithmOrdered                    // NCCL moves the shards, and allfold reduces them.
	AlgorithmTwoLevel                   // allfold reduces inside each machine, and NCCL between them.
)

func (a Algorithm) String() string {
	return capi.Allfold_algorithm_get_name(capi.Allfold_algorithm(a))
}

// Route is the way that a call would take.
type Route struct {
	Backend   Backend
	Algorithm Algorithm
	Reason    string // Why, for people to read.
}

// RouteOf returns the route of a call on count elements of type T: a rank's part for all-gather,
// reduce-scatter, gather, scatter and all-to-all, and otherwise the whole input. Every rank gets the
// same answer. It does not hold for a bitwise operator, which never takes [AlgorithmDelegated].
func RouteOf[T Scalar](comm *Comm, collective Collective, count int) (Route, error) {
	if count < 0 {
		return Route{}, invalid("count is %d; it must not be negative", count)
	}
	route := capi.NewAllfold_route()
	defer capi.DeleteAllfold_route(route)
	err := comm.use(func(comm uintptr) uintptr {
		return capi.Allfold_comm_get_route(
			comm, capi.Allfold_collective(collective), uint64(count), dtypeOf[T](), route)
	})
	if err != nil {
		return Route{}, err
	}
	return Route{Backend(route.GetBackend()), Algorithm(route.GetAlgorithm()), route.GetReason()}, nil
}

// Counters returns how many calls this rank has made on one route, and their input bytes. A
// captured call counts once, however often it is replayed.
func (c *Comm) Counters(backend Backend, algorithm Algorithm) (calls, bytes uint64, err error) {
	err = c.use(func(comm uintptr) uintptr {
		return capi.Allfold_comm_get_counters(
			comm, capi.Allfold_backend(backend), capi.Allfold_algorithm(algorithm), &calls, &bytes)
	})
	return calls, bytes, err
}

// WaitTime returns how long this rank's collectives and messages have waited for peer, in all. It
// grows during a wait, so the peer whose time grows fastest on most ranks is the straggler.
func (c *Comm) WaitTime(peer int) (time.Duration, error) {
	var nanoseconds uint64
	err := c.use(func(comm uintptr) uintptr {
		return capi.Allfold_comm_get_wait_time(comm, narrow(peer), &nanoseconds)
	})
	return time.Duration(nanoseconds), err
}

// DirectCalls returns how many finished calls and replays ran on registered or symmetric buffers.
func (c *Comm) DirectCalls() (calls uint64, err error) {
	err = c.use(func(comm uintptr) uintptr { return capi.Allfold_comm_get_direct_calls(comm, &calls) })
	return calls, err
}
