package allfold

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"

	"allfold/internal/capi"
)

// Code is the kind of an [Error], to test for with [errors.Is]. Later releases may add codes.
type Code int32

// The kinds of error.
const (
	ErrInvalidArgument Code = 1  // An argument, option or variable is wrong. Nothing was changed.
	ErrInvalidState    Code = 2  // The call does not fit the object's state.
	ErrUnsupported     Code = 3  // This machine or placement of ranks cannot serve the request.
	ErrTimeout         Code = 4  // A rank did not arrive within Config.Timeout.
	ErrPeerLost        Code = 5  // A rank died, lost its connection or left early.
	ErrAborted         Code = 6  // A rank aborted the communicator, or its context did.
	ErrMismatch        Code = 7  // Ranks disagree on a call, a rank number or a setting.
	ErrNetwork         Code = 8  // An address cannot be resolved or listened on.
	ErrAuthentication  Code = 9  // The token or the ID's secret is not rank 0's.
	ErrOutOfMemory     Code = 10 // Host or device memory ran out.
	ErrSystem          Code = 11 // An operating system call failed.
	ErrCUDA            Code = 12 // A CUDA call failed.
	ErrNCCL            Code = 13 // An NCCL call failed.
	ErrInternal        Code = 14 // A fault in allfold itself.
)

var codeNames = [...]string{
	"success", "invalid argument", "invalid state", "unsupported", "timeout", "peer lost",
	"aborted", "mismatch", "network", "authentication", "out of memory", "system", "CUDA", "NCCL",
	"internal",
}

func (c Code) Error() string {
	if c < 0 || int(c) >= len(codeNames) {
		return fmt.Sprintf("allfold: error %d", int32(c))
	}
	return "allfold: " + codeNames[c]
}

// ErrClosed matches the error of a call on a closed handle, and of a call that Close cut short.
var ErrClosed = errors.New("allfold: closed")

// NoRank stands for "no rank".
const NoRank = capi.ALLFOLD_RANK_NONE

// Error is the type of every error that this package makes.
type Error struct {
	Code    Code
	Rank    int    // The rank that caused the error, or NoRank.
	Message string // The cause and the remedy.
	causes  []error
}

func (e *Error) Error() string { return "allfold: " + e.Message }

// Unwrap returns the code and, where they apply, [ErrClosed] or the context's error and cause.
func (e *Error) Unwrap() []error { return append([]error{e.Code}, e.causes...) }

// take converts and frees what a fallible C function returned.
func take(failure uintptr) error {
	if failure == 0 {
		return nil
	}
	defer capi.Allfold_error_free(failure)
	return &Error{
		Code:    Code(capi.Allfold_error_get_code(failure)),
		Rank:    int(capi.Allfold_error_get_rank(failure)),
		Message: capi.Allfold_error_get_message(failure),
	}
}

func invalid(format string, values ...any) error {
	return &Error{Code: ErrInvalidArgument, Rank: NoRank, Message: fmt.Sprintf(format, values...)}
}

func closed(what string) error {
	return &Error{ErrInvalidState, NoRank, what + " is closed or nil", []error{ErrClosed}}
}

// cancelled is the error of a call that ctx ended outside the library.
func cancelled(ctx context.Context, doing string) error {
	message := fmt.Sprintf("gave up %s: %v", doing, context.Cause(ctx))
	return &Error{ErrAborted, NoRank, message, []error{ctx.Err(), context.Cause(ctx)}}
}

// blame adds causes to err if it is an abort.
func blame(err error, causes ...error) error {
	var failure *Error
	if errors.As(err, &failure) && failure.Code == ErrAborted {
		failure.causes = append(failure.causes, causes...)
	}
	return err
}

// checkText refuses text that C would cut short.
func checkText(name, text string) error {
	if strings.ContainsRune(text, 0) {
		return invalid("%s contains a NUL byte", name)
	}
	return nil
}

// narrow saturates, so that the library refuses a number that truncation would make valid.
func narrow(number int) int32 { return int32(min(max(number, math.MinInt32), math.MaxInt32)) }
