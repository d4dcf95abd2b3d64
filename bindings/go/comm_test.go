package allfold_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"allfold"
)

func TestUniqueIDAsText(t *testing.T) {
	id := must(allfold.NewUniqueID(""))
	text := must(json.Marshal(id))
	equal(t, len(text), 2+256)
	var parsed allfold.UniqueID
	ok(t, json.Unmarshal(text, &parsed))
	equal(t, parsed, id)
	for _, bad := range []string{"", "00", strings.Repeat("x", 256), strings.Repeat("0", 258)} {
		fails(t, parsed.UnmarshalText([]byte(bad)), "256 hexadecimal", allfold.ErrInvalidArgument)
	}
	equal(t, parsed, id)
}

func TestUniqueIDHidesItsSecret(t *testing.T) {
	id := must(allfold.NewUniqueID(""))
	var line bytes.Buffer
	slog.New(slog.NewJSONHandler(&line, nil)).Info("joining", "id", id)
	equal(t, strings.Contains(line.String(), `"id":"UniqueID(secret)"`), true)
	equal(t, fmt.Sprint(id), "UniqueID(secret)")
}

func TestSymmetricBuffer(t *testing.T) {
	const length = 30_000
	joinTeam(t, 3, cpuConfig()).each(func(rank int, comm *allfold.Comm) {
		buffer := must(allfold.NewSymmetricBuffer[int32](background, comm, length))
		elements := buffer.UnsafeElements()
		for i := range elements {
			elements[i] = int32(i) << rank
		}
		ok(t, allfold.AllReduce(background, comm, elements, elements, allfold.Sum))
		equal(t, must(comm.DirectCalls()), 1)
		ok(t, comm.Close())
		for i, sum := range must(buffer.Slice(5, length)).UnsafeElements() {
			equal(t, sum, 7*int32(i+5))
		}
		fails(t, errOf(allfold.NewSymmetricBuffer[int32](background, comm, 1)), "closed", allfold.ErrClosed)
		ok(t, buffer.Close())
		equal(t, len(buffer.UnsafeElements()), 0)
	})
}

func TestJoinEnv(t *testing.T) {
	id := must(allfold.NewUniqueID(""))
	t.Setenv("ALLFOLD_ID", string(must(id.MarshalText())))
	t.Setenv("ALLFOLD_RANK", "1")
	t.Setenv("ALLFOLD_WORLD_SIZE", "2")
	t.Setenv("ALLFOLD_DEVICE", "cpu")
	together(2, func(rank int) {
		var comm *allfold.Comm
		if rank == 0 {
			comm = must(allfold.Join(background, id, 0, 2, nil))
		} else {
			comm = must(allfold.JoinEnv(background, nil))
		}
		defer comm.Close()
		equal(t, comm.Rank(), rank)
		equal(t, comm.WorldSize(), 2)
		equal(t, comm.Device(), allfold.CPU)
		checkSum(t, comm, rank, 0, 1)
	})
}

func freePort(t *testing.T) uint16 {
	socket := must(syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0))
	defer syscall.Close(socket)
	ok(t, syscall.Bind(socket, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	return uint16(must(syscall.Getsockname(socket)).(*syscall.SockaddrInet4).Port)
}

func TestJoinAddress(t *testing.T) {
	port, config := freePort(t), cpuConfig()
	config.Options = map[string]string{"token": "secret"}
	together(2, func(rank int) {
		if rank == 1 {
			_, err := allfold.JoinAddress(background, "127.0.0.1", port, rank, 2, cpuConfig())
			fails(t, err, "token", allfold.ErrAuthentication)
		}
		comm := must(allfold.JoinAddress(background, "127.0.0.1", port, rank, 2, config))
		defer comm.Close()
		checkSum(t, comm, rank, 0, 1)
	})
}

func TestGroups(t *testing.T) {
	comms, groups := joinTeam(t, 3, cpuConfig()), make(team, 3)
	defer groups.close()
	comms.each(func(rank int, comm *allfold.Comm) {
		group := must(comm.Group(background, []int{0, 2}, nil))
		groups[rank] = group
		equal(t, group == nil, rank == 1)
		ok(t, comm.ShutdownGroups(background))
		equal(t, group.IsShutDown(), rank != 1)
		equal(t, comm.IsShutDown(), false)
		ok(t, comm.RestartGroups(background))
		if group != nil {
			equal(t, group.Rank(), rank/2)
			equal(t, must(group.ParentRank(1)), 2)
			equal(t, must(comm.TranslateRank(2, group)), 1)
			equal(t, must(comm.TranslateRank(1, group)), allfold.NoRank)
		}
	})
	comms.close()
	together(2, func(i int) { checkSum(t, groups[2*i], 2*i, 0, 2) })
}

func TestRestart(t *testing.T) {
	joinTeam(t, 2, cpuConfig()).each(func(rank int, comm *allfold.Comm) {
		ok(t, comm.Shutdown(background))
		equal(t, comm.IsShutDown(), true)
		fails(t, allfold.Barrier(background, comm), "shut down", allfold.ErrInvalidState)
		ok(t, comm.Restart(background))
		checkSum(t, comm, rank, 0, 1)
	})
}

func TestSurvivors(t *testing.T) {
	comms := joinTeam(t, 3, cpuConfig())
	fails(t, errOf(comms[0].Survivors(background, nil)), "not failed", allfold.ErrInvalidState)
	comms.each(func(rank int, comm *allfold.Comm) {
		if rank == 1 {
			comm.Close()
			return
		}
		var failure *allfold.Error
		if err := allfold.Barrier(background, comm); !errors.As(err, &failure) {
			t.Errorf("got %v, want an *allfold.Error", err)
			return
		}
		equal(t, failure.Code, allfold.ErrPeerLost)
		equal(t, failure.Rank, 1)
		survivors := must(comm.Survivors(background, nil))
		defer survivors.Close()
		comm.Close()
		equal(t, must(survivors.ParentRank(1)), 2)
		checkSum(t, survivors, rank, 0, 2)
	})
}

func TestRegistration(t *testing.T) {
	joinTeam(t, 2, cpuConfig()).each(func(_ int, comm *allfold.Comm) {
		// The C library unmaps so large a block when it is freed.
		buffer := must(allfold.NewBuffer[uint8](allfold.CPU, 64<<20))
		ok(t, must(buffer.Slice(0, 1)).Write(background, nil, []uint8{7}))
		alias := must(allfold.UnsafeBuffer[uint8](allfold.CPU, buffer.Address(), 1))
		ok(t, buffer.Register(background, comm))
		ok(t, buffer.Register(background, comm))
		ok(t, buffer.Unregister(background, comm))
		buffer.Close()
		output := bufferOf(t, allfold.CPU, poisoned[uint8](1))
		ok(t, allfold.AllReduceOn(background, comm, nil, alias, output, allfold.Sum))
		same(t, "a closed buffer that is still registered", contents(t, nil, output), []uint8{14})
		ok(t, buffer.Unregister(background, comm))
		fails(t, buffer.Unregister(background, comm), "not registered", allfold.ErrInvalidArgument)
	})
}

func TestCaptureScopeEndsOnEveryPath(t *testing.T) {
	comm, failure := joinTeam(t, 1, cpuConfig())[0], errors.New("no graph")
	fails(t, comm.CaptureScope(background, func() error { return failure }), "no graph", failure)
	func() {
		defer func() { equal(t, recover(), any(failure)) }()
		_ = comm.CaptureScope(background, func() error { panic(failure) })
	}()
	ok(t, comm.CaptureScope(background, func() error {
		fails(t, comm.CaptureScope(background, nil), "scope is open", allfold.ErrInvalidState)
		return nil
	}))
	ok(t, comm.ClearCaptures(background))
}

func TestRoutesAndCounters(t *testing.T) {
	joinTeam(t, 2, cpuConfig()).each(func(rank int, comm *allfold.Comm) {
		route := must(allfold.RouteOf[int64](comm, allfold.CollectiveAllReduce, 1))
		equal(t, route.Backend.String()+" "+route.Algorithm.String(), "host one_shot")
		equal(t, route.Reason == "", false)
		checkSum(t, comm, rank, 0, 1)
		calls, size, err := comm.Counters(route.Backend, route.Algorithm)
		ok(t, err)
		equal(t, [2]uint64{calls, size}, [2]uint64{1, 8})
		equal(t, must(comm.DirectCalls()), 0)
	})
}

func TestGroupKeepsItsParentsLogger(t *testing.T) {
	var log bytes.Buffer
	config := cpuConfig()
	config.Logger = slog.New(slog.NewTextHandler(&log, nil))
	comm := joinTeam(t, 1, config)[0]
	group := must(comm.Group(background, []int{0}, nil))
	comm.Close()
	runtime.GC()
	group.Abort("on purpose")
	group.Close()
	equal(t, strings.Count(log.String(), `level=INFO msg="rank 0: joined`), 2)
	equal(t, strings.Count(log.String(), `level=ERROR msg="rank 0: failed`), 1)
}

type panickingWriter struct{}

func (panickingWriter) Write([]byte) (int, error) { panic("on purpose") }

func TestLoggerThatPanics(t *testing.T) {
	config := cpuConfig()
	config.Logger = slog.New(slog.NewTextHandler(panickingWriter{}, nil))
	comm := joinTeam(t, 1, config)[0]
	comm.Abort("twice")
	fails(t, comm.Err(), "twice", allfold.ErrAborted)
}

func TestMachine(t *testing.T) {
	equal(t, strings.Contains(must(allfold.Report()), "NCCL"), true)
	absent := allfold.DeviceCount()
	fails(t, errOf(allfold.NewStream(allfold.CUDA(absent))), strconv.Itoa(absent))
}
