package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"

	"allfold"
)

// rank is a worker process's state.
type rank struct{ comm *allfold.Comm }

// work answers orders until the scheduler is gone.
func work() error {
	var self rank
	defer func() { self.comm.Close() }()
	orders, replies := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var next order
		if err := orders.Decode(&next); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		answer := reply{Sum: next.Vector}
		if err := self.obey(next); err != nil {
			answer = reply{Error: err.Error()}
		}
		if err := replies.Encode(answer); err != nil {
			return err
		}
	}
}

// obey joins, or sums the order's vector in place.
func (r *rank) obey(next order) (err error) {
	ctx, cancel := context.WithDeadline(context.Background(), next.Deadline)
	defer cancel()
	if next.ID != nil {
		r.comm.Close()
		config := &allfold.Config{Device: allfold.CPU}
		r.comm, err = allfold.Join(ctx, *next.ID, next.Rank, next.WorldSize, config)
		return err
	}
	for i := range next.Vector {
		next.Vector[i] *= float32(r.comm.Rank() + 1)
	}
	return allfold.AllReduce(ctx, r.comm, next.Vector, next.Vector, allfold.Sum)
}
