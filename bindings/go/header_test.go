package allfold_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"allfold"
	"allfold/internal/capi"
)

func header() string { return string(must(os.ReadFile("../../capi/allfold.h"))) }

func TestEveryFunctionIsUsed(t *testing.T) {
	var source strings.Builder
	for _, name := range must(filepath.Glob("*.go")) {
		if !strings.HasSuffix(name, "_test.go") {
			source.Write(must(os.ReadFile(name)))
		}
	}
	functions := regexp.MustCompile(`(?m)^\w.*[ *]allfold_(\w+)\(`).FindAllStringSubmatch(header(), -1)
	if len(functions) < 60 {
		t.Fatalf("found only %d functions in the header", len(functions))
	}
	for _, function := range functions {
		// typemaps.i says why these are left out.
		if function[1] == "dtype_opaque" || function[1] == "dtype_with_shape" {
			continue
		}
		if !regexp.MustCompile(`capi\.Allfold_` + function[1] + `\b`).MatchString(source.String()) {
			t.Errorf("the package does not use allfold_%s", function[1])
		}
	}
}

func TestConstantsAreTheHeaders(t *testing.T) {
	constants := map[string]any{
		"ERROR_CODE_OK": 0, "ERROR_CODE_INVALID_ARGUMENT": allfold.ErrInvalidArgument,
		"ERROR_CODE_INVALID_STATE": allfold.ErrInvalidState, "ERROR_CODE_CUDA": allfold.ErrCUDA,
		"ERROR_CODE_UNSUPPORTED": allfold.ErrUnsupported, "ERROR_CODE_TIMEOUT": allfold.ErrTimeout,
		"ERROR_CODE_PEER_LOST": allfold.ErrPeerLost, "ERROR_CODE_ABORTED": allfold.ErrAborted,
		"ERROR_CODE_MISMATCH": allfold.ErrMismatch, "ERROR_CODE_NETWORK": allfold.ErrNetwork,
		"ERROR_CODE_AUTHENTICATION": allfold.ErrAuthentication, "ERROR_CODE_NCCL": allfold.ErrNCCL,
		"ERROR_CODE_OUT_OF_MEMORY": allfold.ErrOutOfMemory, "ERROR_CODE_SYSTEM": allfold.ErrSystem,
		"ERROR_CODE_INTERNAL": allfold.ErrInternal,

		"OP_SUM": allfold.Sum, "OP_PROD": allfold.Prod, "OP_MAX": allfold.Max, "OP_MIN": allfold.Min,
		"OP_AVG": allfold.Avg, "OP_BAND": allfold.BitAnd, "OP_BOR": allfold.BitOr,
		"OP_BXOR": allfold.BitXor,

		"COLLECTIVE_ALL_REDUCE":          allfold.CollectiveAllReduce,
		"COLLECTIVE_ALL_GATHER":          allfold.CollectiveAllGather,
		"COLLECTIVE_REDUCE_SCATTER":      allfold.CollectiveReduceScatter,
		"COLLECTIVE_BROADCAST":           allfold.CollectiveBroadcast,
		"COLLECTIVE_ALLTOALL_TRANSPOSE":  allfold.CollectiveAllToAllTranspose,
		"COLLECTIVE_BARRIER":             allfold.CollectiveBarrier,
		"COLLECTIVE_ALL_REDUCE_RMS_NORM": allfold.CollectiveAllReduceRMSNorm,
		"COLLECTIVE_REDUCE":              allfold.CollectiveReduce,
		"COLLECTIVE_GATHER":              allfold.CollectiveGather,
		"COLLECTIVE_SCATTER":             allfold.CollectiveScatter,
		"COLLECTIVE_ALLTOALL":            allfold.CollectiveAllToAll,
		"COLLECTIVE_ALL_GATHERV":         allfold.CollectiveAllGatherV,
		"COLLECTIVE_ALLTOALLV":           allfold.CollectiveAllToAllV,
		"COLLECTIVE_SEND_RECEIVE":        allfold.CollectiveSendReceive,

		"QUANTIZATION_NONE": allfold.NoQuantization, "QUANTIZATION_FP8_STATIC": allfold.FP8Static,
		"QUANTIZATION_FP8_PER_ROW": allfold.FP8PerRow,

		"BACKEND_HOST": allfold.BackendHost, "BACKEND_CUDA": allfold.BackendCUDA,
		"BACKEND_NCCL": allfold.BackendNCCL, "BACKEND_UCX": allfold.BackendUCX,

		"ALGORITHM_ONE_SHOT": allfold.AlgorithmOneShot, "ALGORITHM_TWO_SHOT": allfold.AlgorithmTwoShot,
		"ALGORITHM_CHUNKED": allfold.AlgorithmChunked, "ALGORITHM_ORDERED": allfold.AlgorithmOrdered,
		"ALGORITHM_DELEGATED": allfold.AlgorithmDelegated, "ALGORITHM_TWO_LEVEL": allfold.AlgorithmTwoLevel,
	}
	pattern := regexp.MustCompile(`ALLFOLD_((?:ERROR_CODE|OP|QUANTIZATION|COLLECTIVE|BACKEND|ALGORITHM)_\w+) = (\d+)`)
	declared := pattern.FindAllStringSubmatch(header(), -1)
	equal(t, len(declared), len(constants))
	for _, match := range declared {
		equal(t, fmt.Sprintf("%s = %d", match[1], constants[match[1]]), match[1]+" = "+match[2])
	}
}

func TestVersion(t *testing.T) {
	var major, minor, patch int
	must(fmt.Sscanf(allfold.Version(), "%d.%d.%d", &major, &minor, &patch))
	equal(t, major*10000+minor*100+patch, capi.ALLFOLD_VERSION)
}
