package allfold

import (
	"fmt"
	"strconv"
	"strings"

	"allfold/internal/capi"
)

// Device names where data lives: "cpu", or a GPU such as "cuda:0".
type Device string

const (
	// Auto leaves the choice to ALLFOLD_DEVICE, or else to the library: the CPU where there is no
	// GPU, the launcher's local rank in [JoinEnv], and otherwise the thread's current CUDA device.
	Auto Device = ""
	// CPU is host memory.
	CPU Device = "cpu"
)

const cpuOrdinal = int32(capi.ALLFOLD_DEVICE_CPU)

// CUDA names a GPU by its ordinal.
func CUDA(ordinal int) Device { return Device("cuda:" + strconv.Itoa(ordinal)) }

func deviceOf(ordinal int32) Device {
	if ordinal == cpuOrdinal {
		return CPU
	}
	return CUDA(int(ordinal))
}

// ordinal is the library's number for a device other than Auto.
func (d Device) ordinal() (int32, error) {
	if d == CPU {
		return cpuOrdinal, nil
	}
	digits, found := strings.CutPrefix(string(d), "cuda:")
	ordinal, err := strconv.ParseUint(digits, 10, 31)
	if !found || err != nil {
		return 0, invalid(`the device is %q; it must be "cpu" or a GPU such as "cuda:0"`, d)
	}
	return int32(ordinal), nil
}

// DeviceCount returns the number of GPUs that this process can use: 0 where there is no driver.
func DeviceCount() int { return int(capi.Allfold_device_count()) }

// Version returns the loaded library's version, such as "1.0.0".
func Version() string {
	number := capi.Allfold_version()
	return fmt.Sprintf("%d.%d.%d", number/10000, number/100%100, number%100)
}

// Report describes the driver, the GPUs, peer access, NCCL and shared memory, for people to read.
func Report() (string, error) {
	var report uintptr
	if err := take(capi.Allfold_report_new(&report)); err != nil {
		return "", err
	}
	defer capi.Allfold_report_free(report)
	return capi.Allfold_report_get_text(report), nil
}
