package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"sync"
	"time"

	"allfold"
)

const (
	attempts = 3
	joinTime = 60 * time.Second
	grace    = 2 * time.Second // For a worker to report that the deadline has passed.
)

type scheduler struct {
	workers  []*worker // By rank; nil where one is to be started.
	deadline time.Duration
	joined   bool
}

// sum serves one request, and repairs the team if it has to.
func (s *scheduler) sum(vector []float32) (sum []float32, err error) {
	for range attempts {
		if !s.joined {
			err = s.join()
		}
		if err == nil {
			if sum, err = s.command(order{Vector: vector}, s.deadline); err == nil {
				return sum, nil
			}
		}
		log.Print(err)
		s.joined = false
	}
	return nil, fmt.Errorf("gave up after %d attempts", attempts)
}

// join starts the missing workers, and has them all join a new communicator. The others keep their
// processes, and so whatever they have loaded.
func (s *scheduler) join() error {
	for rank := range s.workers {
		if s.workers[rank] != nil {
			continue
		}
		started, err := startWorker()
		if err != nil {
			return err
		}
		s.workers[rank] = started
		log.Printf("started worker %d as process %d", rank, started.process.Process.Pid)
	}
	id, err := allfold.NewUniqueID("")
	if err == nil {
		_, err = s.command(order{ID: &id}, joinTime)
	}
	s.joined = err == nil
	return err
}

// command gives every worker the order, and drops those that do not answer.
func (s *scheduler) command(common order, limit time.Duration) ([]float32, error) {
	common.Deadline, common.WorldSize = time.Now().Add(limit), len(s.workers)
	replies, errs := make([]reply, len(s.workers)), make([]error, len(s.workers))
	var asked sync.WaitGroup
	for rank, member := range s.workers {
		own := common
		own.Rank = rank
		asked.Add(1)
		go func() {
			defer asked.Done()
			if err := member.ask(own, &replies[rank]); err != nil {
				member.stop()
				s.workers[rank], errs[rank] = nil, fmt.Errorf("worker %d %w", rank, err)
			} else if replies[rank].Error != "" {
				errs[rank] = fmt.Errorf("worker %d reports: %s", rank, replies[rank].Error)
			}
		}()
	}
	asked.Wait()
	return replies[0].Sum, errors.Join(errs...)
}

func (s *scheduler) close() {
	for _, member := range s.workers {
		if member != nil {
			member.stop()
		}
	}
}

// worker is the scheduler's end of a worker process.
type worker struct {
	process *exec.Cmd
	orders  *json.Encoder
	replies *json.Decoder
}

func startWorker() (*worker, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	process := exec.Command(program, "-worker")
	process.Stderr = os.Stderr
	input, err := process.StdinPipe()
	if err != nil {
		return nil, err
	}
	output, err := process.StdoutPipe()
	if err != nil {
		return nil, err
	}
	return &worker{process, json.NewEncoder(input), json.NewDecoder(output)}, process.Start()
}

// ask waits for the reply to an order. It kills a worker that stays silent, which ends the wait.
func (w *worker) ask(own order, answer *reply) error {
	timer := time.AfterFunc(time.Until(own.Deadline)+grace, func() { _ = w.process.Process.Kill() })
	err := w.orders.Encode(own)
	if err == nil {
		err = w.replies.Decode(answer)
	}
	if !timer.Stop() {
		return errors.New("missed the deadline")
	}
	if err != nil {
		return fmt.Errorf("is gone: %w", err)
	}
	return nil
}

// stop ends the process. A rank leaves nothing behind when it is killed.
func (w *worker) stop() {
	_ = w.process.Process.Kill()
	_ = w.process.Wait()
}
