package capi

// A file that exports a function may not define C functions, so this is apart from hooks.go.

// #include <stdint.h>
import "C"

import (
	"fmt"
	"os"
	"sync"
)

// LogFunc receives one line of the library's log.
type LogFunc func(level Allfold_log_level, message string)

// logFuncs maps the Context of a Hooks to its LogFunc.
var logFuncs sync.Map

//export allfoldGoLog
func allfoldGoLog(hooks C.uintptr_t, level C.int32_t, message *C.char) {
	// A panic would skip the library's frames, and leave its locks held.
	defer func() {
		if cause := recover(); cause != nil {
			fmt.Fprintln(os.Stderr, "allfold: the logger panicked:", cause)
		}
	}()
	if log, found := logFuncs.Load(uintptr(hooks)); found {
		log.(LogFunc)(Allfold_log_level(level), C.GoString(message))
	}
}
