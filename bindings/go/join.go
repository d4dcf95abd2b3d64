package allfold

import (
	"cmp"
	"context"
	"unsafe"

	"allfold/internal/capi"
)

// Join joins the worldSize ranks that hold id, in any order.
func Join(ctx context.Context, id UniqueID, rank, worldSize int, config *Config) (*Comm, error) {
	return join(ctx, nil, config, func(config uintptr, comm *uintptr) error {
		return take(capi.Allfold_comm_new(&id[0], narrow(rank), narrow(worldSize), config, comm))
	})
}

// JoinAddress joins at the host and port where rank 0 listens. With the option "token", only ranks
// that know it get in.
func JoinAddress(
	ctx context.Context, host string, port uint16, rank, worldSize int, config *Config,
) (*Comm, error) {
	if err := checkText("the host", host); err != nil {
		return nil, err
	}
	return join(ctx, nil, config, func(config uintptr, comm *uintptr) error {
		return take(capi.Allfold_comm_new_from_address(
			host, port, narrow(rank), narrow(worldSize), config, comm))
	})
}

// JoinEnv joins the ranks that "allfold run", torchrun, mpirun or srun started.
func JoinEnv(ctx context.Context, config *Config) (*Comm, error) {
	return join(ctx, nil, config, func(config uintptr, comm *uintptr) error {
		return take(capi.Allfold_comm_new_from_env(config, comm))
	})
}

// Group makes a communicator of the listed ranks, numbered in ascending order. Every rank of c
// passes the same list, and those not in it get nil. The group may outlive c. Collective.
func (c *Comm) Group(ctx context.Context, ranks []int, config *Config) (*Comm, error) {
	members := make([]int32, len(ranks))
	for i, rank := range ranks {
		members[i] = narrow(rank)
	}
	return c.derive(ctx, config, func(parent, config uintptr, group *uintptr) uintptr {
		return capi.Allfold_comm_new_group(
			parent, unsafe.SliceData(members), int64(len(members)), config, group)
	})
}

// Survivors makes a communicator of the ranks that are alive and make this call, in their old
// order. c must have failed, and must still be closed. Collective over the survivors.
func (c *Comm) Survivors(ctx context.Context, config *Config) (*Comm, error) {
	return c.derive(ctx, config, capi.Allfold_comm_new_from_survivors)
}

// derive makes a communicator from c. The library waits first on c, which an abort releases, and
// then on the new one, which only its interrupt flag does.
func (c *Comm) derive(
	ctx context.Context, config *Config, create func(parent, config uintptr, comm *uintptr) uintptr,
) (*Comm, error) {
	if c == nil || !c.handle.isOpen() {
		return nil, closed("the communicator")
	}
	bounded, cancel := c.untilClosed(ctx)
	defer cancel()
	return join(bounded, c, config, func(config uintptr, comm *uintptr) error {
		return c.block(ctx, func(parent uintptr) uintptr { return create(parent, config, comm) })
	})
}

// join runs create, interrupting it if ctx ends, and wraps the communicator if it made one.
func join(
	ctx context.Context, parent *Comm, config *Config, create func(uintptr, *uintptr) error,
) (*Comm, error) {
	config = cmp.Or(config, &Config{})
	kin := &family{}
	if parent != nil {
		kin = parent.family
	}
	kin.retain()
	defer kin.release()

	hooks := capi.NewHooks(logTo(config.Logger))
	pointer, err := createWith(ctx, config, hooks, create)
	if pointer == 0 {
		hooks.Free()
		return nil, err
	}
	comm := newComm(pointer, parent, kin)
	kin.add(comm, hooks)
	return comm, nil
}

func createWith(
	ctx context.Context, config *Config, hooks capi.Hooks, create func(uintptr, *uintptr) error,
) (uintptr, error) {
	var settings, comm uintptr
	if err := take(capi.Allfold_config_new(&settings)); err != nil {
		return 0, err
	}
	defer capi.Allfold_config_free(settings)
	if err := config.apply(settings, hooks); err != nil {
		return 0, err
	}

	raised := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		hooks.Interrupt()
		close(raised)
	})
	err := create(settings, &comm)
	if stop() {
		return comm, err
	}
	<-raised
	if err != nil {
		return 0, blame(err, ctx.Err(), context.Cause(ctx))
	}
	// The join won the race, but the flag would interrupt its first slow call.
	if comm != 0 {
		capi.Allfold_comm_abort(comm, reasonText(reasonOf(ctx)))
		capi.Allfold_comm_free(comm)
	}
	return 0, cancelled(ctx, "joining")
}
