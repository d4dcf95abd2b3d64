// Scheduler drives a team of worker processes without being a rank itself.
//
// Each line of standard input is a request: a vector of numbers. Worker r scales it by r + 1, which
// stands for its shard of a model, and the workers sum their results. A worker that dies or misses
// the deadline is replaced, and the request is tried again.
//
//	echo 1 2 3 | scheduler -workers 3
package main

import (
	"bufio"
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"allfold"
)

// order is what the scheduler asks of a worker: to join if there is an ID, and otherwise to sum.
type order struct {
	Deadline        time.Time
	ID              *allfold.UniqueID
	Rank, WorldSize int
	Vector          []float32
}

// reply is a worker's answer to an order.
type reply struct {
	Sum   []float32
	Error string
}

func main() {
	workers := flag.Int("workers", 2, "the number of worker processes")
	deadline := flag.Duration("deadline", 10*time.Second, "the time that one request may take")
	isWorker := flag.Bool("worker", false, "run as a worker; the scheduler passes this")
	flag.Parse()
	log.SetFlags(0)
	var err error
	switch {
	case *isWorker:
		err = work()
	case *workers < 1 || *deadline <= 0:
		log.Fatal("-workers and -deadline must be positive")
	default:
		err = serve(&scheduler{workers: make([]*worker, *workers), deadline: *deadline})
	}
	if err != nil {
		log.Fatal(err)
	}
}

func serve(team *scheduler) error {
	defer team.close()
	requests := bufio.NewScanner(os.Stdin)
	for requests.Scan() {
		vector, err := parse(requests.Text())
		if err == nil {
			vector, err = team.sum(vector)
		}
		if err != nil {
			fmt.Println("error:", err)
		} else {
			fmt.Println("result:", vector)
		}
	}
	return requests.Err()
}

// largest keeps the sums finite, as JSON needs them.
const largest = 1e30

func parse(line string) ([]float32, error) {
	var vector []float32
	for _, word := range strings.Fields(line) {
		number, err := strconv.ParseFloat(word, 32)
		if err != nil || !(math.Abs(number) < largest) {
			return nil, fmt.Errorf("%q is not a number below %g", word, largest)
		}
		vector = append(vector, float32(number))
	}
	return vector, nil
}
