// Rank is the Go member of a communicator whose ranks are written in different languages. It joins
// from the environment, and sums FOLDER/input-RANK.bin, as float32, into FOLDER/output-RANK.bin.
//
// Usage: rank cpu|cuda FOLDER
package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"os"

	"allfold"
)

func main() {
	if len(os.Args) != 3 || (os.Args[1] != "cpu" && os.Args[1] != "cuda") {
		log.Fatal("usage: rank cpu|cuda FOLDER")
	}
	if err := run(context.Background(), os.Args[1] == "cuda", os.Args[2]); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, onGPU bool, folder string) error {
	config := &allfold.Config{Device: allfold.CPU}
	if onGPU {
		config.Device = allfold.Auto
	}
	comm, err := allfold.JoinEnv(ctx, config)
	if err != nil {
		return err
	}
	defer comm.Close()
	if onGPU && comm.Device() == allfold.CPU {
		return errors.New("there is no GPU")
	}

	data, err := os.ReadFile(fmt.Sprintf("%s/input-%d.bin", folder, comm.Rank()))
	if err != nil {
		return err
	}
	values := make([]float32, len(data)/4)
	if _, err := binary.Decode(data, binary.NativeEndian, values); err != nil {
		return err
	}
	if onGPU {
		err = sumOnGPU(ctx, comm, values)
	} else {
		err = allfold.AllReduce(ctx, comm, values, values, allfold.Sum)
	}
	if err != nil {
		return err
	}
	if _, err := binary.Encode(data, binary.NativeEndian, values); err != nil {
		return err
	}
	return os.WriteFile(fmt.Sprintf("%s/output-%d.bin", folder, comm.Rank()), data, 0o644)
}

func sumOnGPU(ctx context.Context, comm *allfold.Comm, values []float32) error {
	buffer, err := allfold.NewBuffer[float32](comm.Device(), len(values))
	if err != nil {
		return err
	}
	defer buffer.Close()
	return errors.Join(
		buffer.Write(ctx, nil, values),
		allfold.AllReduceOn(ctx, comm, nil, buffer, buffer, allfold.Sum),
		comm.Wait(ctx, nil),
		buffer.Read(ctx, nil, values),
	)
}
