// Overhead measures what the Go binding adds to the C call. It uses one CPU rank and 16 elements,
// where the library itself does least, and keeps the fastest of many short timings.
package main

/*
#cgo pkg-config: allfold
#include <allfold.h>

static allfold_comm *comm;
static float values[16];

static bool join(void) {
  allfold_unique_id id;
  allfold_config *config = NULL;
  const bool failed = allfold_unique_id_generate(NULL, &id) || allfold_config_new(&config) ||
                      allfold_config_set_device(config, ALLFOLD_DEVICE_CPU) ||
                      allfold_comm_new(&id, 0, 1, config, &comm);
  allfold_config_free(config);
  return !failed;
}

static bool all_reduce(int calls) {
  while (calls-- > 0) {
    if (allfold_comm_all_reduce(comm, values, 16, ALLFOLD_DTYPE_FLOAT32, ALLFOLD_OP_SUM, 0, values))
      return false;
  }
  return true;
}
*/
import "C"

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"
	"slices"
	"testing"
	"time"

	"allfold"
)

const calls, rounds = 1000, 1000

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func checkC(succeeded C.bool) error {
	if !succeeded {
		return errors.New("a C call failed")
	}
	return nil
}

func repeated(call func() error) func() {
	return func() {
		for range calls {
			check(call())
		}
	}
}

func main() {
	check(checkC(C.join()))
	background := context.Background()
	id, err := allfold.NewUniqueID("")
	check(err)
	comm, err := allfold.Join(background, id, 0, 1, &allfold.Config{Device: allfold.CPU})
	check(err)
	defer comm.Close()
	x := make([]float32, len(C.values))
	buffer, err := allfold.NewBuffer[float32](allfold.CPU, len(x))
	check(err)
	defer buffer.Close()
	check(buffer.Write(background, nil, x))
	timed, cancel := context.WithTimeout(background, time.Hour)
	defer cancel()

	cases := []struct {
		name string
		run  func()
	}{
		{"C loop", func() { check(checkC(C.all_reduce(calls))) }},
		{"bare cgo call", repeated(func() error { return checkC(C.all_reduce(1)) })},
		{"AllReduce", repeated(func() error {
			return allfold.AllReduce(background, comm, x, x, allfold.Sum)
		})},
		{"AllReduce, deadline", repeated(func() error {
			return allfold.AllReduce(timed, comm, x, x, allfold.Sum)
		})},
		{"AllReduceOn, deadline", repeated(func() error {
			return allfold.AllReduceOn(timed, comm, nil, buffer, buffer, allfold.Sum)
		})},
	}
	// The cases take turns, so that a busy spell of the machine falls on all of them.
	best := slices.Repeat([]float64{math.Inf(1)}, len(cases))
	for range rounds {
		for i, measured := range cases {
			start := time.Now()
			measured.run()
			best[i] = min(best[i], float64(time.Since(start).Nanoseconds())/calls)
		}
	}
	fmt.Printf("%-22s %8s %8s %12s\n", "call", "ns", "above C", "allocations")
	for i, measured := range cases {
		allocations := testing.AllocsPerRun(1, measured.run) / calls
		fmt.Printf("%-22s %8.0f %8.0f %12g\n", measured.name, best[i], best[i]-best[0], allocations)
	}
}
