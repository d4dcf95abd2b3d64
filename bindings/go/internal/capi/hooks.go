// Package capi is allfold.h as SWIG wraps it, with the two callbacks that the library can make.
// Run "./dev bazel run //bindings/go:generate" to rewrite capi.go and capi_wrap.c.
package capi

/*
#cgo pkg-config: allfold
#include <allfold.h>
#include <stdlib.h>

extern void allfoldGoLog(uintptr_t hooks, int32_t level, char *message);

static void forward_log(void *hooks, allfold_log_level level, const char *message) {
  allfoldGoLog((uintptr_t)hooks, level, (char *)message);
}

static bool is_raised(void *flag) { return __atomic_load_n((uint32_t *)flag, __ATOMIC_ACQUIRE); }

static uintptr_t log_callback(void) { return (uintptr_t)forward_log; }
static uintptr_t interrupt_callback(void) { return (uintptr_t)is_raised; }
*/
import "C"

import (
	"sync/atomic"
	"unsafe"
)

// The callbacks to install, each with the Context of a Hooks.
var (
	LogCallback       = uintptr(C.log_callback())
	InterruptCallback = uintptr(C.interrupt_callback())
)

// Hooks is what the callbacks see: a flag in C memory, whose address also names a log function.
// So the library keeps no Go pointer.
type Hooks struct{ flag *uint32 }

// NewHooks returns hooks with a lowered flag. log may be nil.
func NewHooks(log LogFunc) Hooks {
	hooks := Hooks{(*uint32)(C.malloc(C.sizeof_uint32_t))}
	atomic.StoreUint32(hooks.flag, 0)
	if log != nil {
		logFuncs.Store(hooks.Context(), log)
	}
	return hooks
}

// Context is the value to pass with either callback.
func (h Hooks) Context() uintptr { return uintptr(unsafe.Pointer(h.flag)) }

// Interrupt raises the flag, for good.
func (h Hooks) Interrupt() { atomic.StoreUint32(h.flag, 1) }

// Free releases the hooks, which no communicator may use any more.
func (h Hooks) Free() {
	logFuncs.Delete(h.Context())
	C.free(unsafe.Pointer(h.flag))
}
