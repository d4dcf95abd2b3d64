// How allfold.h looks from Go. Handles, errors, addresses and callbacks are all uintptr: cgo would
// panic on a pointer into an object that also holds Go pointers, and a device address is not a
// pointer that the garbage collector may see. The caller keeps the memory alive and in place.

%define %allfold_go_address(TYPE)
%typemap(gotype) TYPE "uintptr"
%typemap(imtype) TYPE "uintptr"
%typemap(in) TYPE "$1 = ($1_ltype)$input;"
%typemap(out) TYPE "$result = ($1_ltype)$1;"
%enddef

%define %allfold_go_output(TYPE, GO_TYPE)
%typemap(gotype) TYPE GO_TYPE
%typemap(imtype) TYPE GO_TYPE
%typemap(in) TYPE "$1 = ($1_ltype)$input;"
%typemap(argout) TYPE ""
%enddef

%define %allfold_go_handle(TYPE)
%allfold_go_address(TYPE *)
%allfold_go_output(TYPE **, "*uintptr")
%enddef

%allfold_for_each_handle(%allfold_go_handle)
%allfold_go_address(allfold_error *)
%allfold_go_address(void *)
%allfold_go_address(uintptr_t)
%allfold_go_address(allfold_log_callback)
%allfold_go_address(allfold_interrupt_callback)

%allfold_go_output(bool *, "*bool")
%allfold_go_output(int32_t *, "*int32")
%allfold_go_output(uint64_t *, "*uint64")
%allfold_go_output(allfold_unique_id *, "*byte")
%ignore allfold_unique_id;
%allfold_go_output(allfold_message *, "*Message")
%ignore allfold_message;
%allfold_go_output(allfold_norm *, "*Norm")
%ignore allfold_norm;

// SWIG's default is int, which C would silently truncate.
%typemap(gotype) int32_t "int32"

// Every Scalar is one of the library's own types, and a slice has no shape.
%ignore allfold_dtype_opaque;
%ignore allfold_dtype_with_shape;
