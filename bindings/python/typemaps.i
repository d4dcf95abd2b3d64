// Python's view of allfold.h. Functions keep their C names. Outputs become return values, errors
// become exceptions, and each call runs without the GIL.
%{
#include "bindings/python/arenas.h"
#include "bindings/python/convert.h"
#include "bindings/python/runtime.h"
%}

%exception {
  Call call;
  if (!BeginCall(&call)) SWIG_fail;
  $action
  EndCall(&call);
}

// An error never reaches Python as a pointer.
%ignore allfold_error_get_code;
%ignore allfold_error_get_message;
%ignore allfold_error_get_rank;
%ignore allfold_error_free;
%typemap(out) allfold_error * {
  if (!CheckResult($1)) SWIG_fail;
  $result = Py_NewRef(Py_None);
}

// A handle is freed with its last reference, so not during a call. None is a closed one.
%define %python_handle(TYPE)
%ignore TYPE##_free;
%{
static void Free_##TYPE(void *pointer) { TYPE##_free(pointer); }
%}
%typemap(in) TYPE * (Handle *handle) {
  if (!(handle = ToHandle($input, #TYPE))) SWIG_fail;
  $1 = handle->pointer;
}
%typemap(in, numinputs=0) TYPE ** (TYPE *made = NULL) "$1 = &made;"
%typemap(argout) TYPE ** {
  Py_DECREF($result);
  $result = FromHandle(*$1, #TYPE, Free_##TYPE);
  *$1 = NULL;
}
%typemap(freearg) TYPE ** {
  if (made$argnum) Free_##TYPE(made$argnum);
}
%enddef
%allfold_for_each_handle(%python_handle)
%typemap(check) allfold_comm * "SetNextCallTarget(handle$argnum);"

// A request is given as the pair of its communicator and itself, so that closing that interrupts it.
%typemap(in) allfold_request * (Handle *comm, Handle *handle) {
  PyObject *first, *second;
  if (!PyArg_ParseTuple($input, "OO", &first, &second)) SWIG_fail;
  if (!(handle = ToHandle(second, "allfold_request"))) SWIG_fail;
  comm = NULL;
  if (first != Py_None && !(comm = ToHandle(first, "allfold_comm"))) SWIG_fail;
  $1 = handle->pointer;
}
%typemap(check) allfold_request * "SetNextCallTarget(comm$argnum);"
// Freeing a new one might block, so it is added to a list, where no exception can drop it.
%typemap(in, numinputs=1) allfold_request ** (allfold_request *made = NULL) "$1 = &made;"
%typemap(argout) allfold_request ** {
  PyObject *capsule = FromHandle(*$1, "allfold_request", Free_allfold_request);
  *$1 = NULL;
  if (capsule == NULL || PyList_Append($input, capsule) < 0) Py_CLEAR($result);
  Py_XDECREF(capsule);
}

// Unlike SWIG's own conversions, these take any object with __index__ and name the argument.
%define %python_integer(TYPE, LEAST, MOST)
%typemap(in) TYPE (int64_t value) {
  if (!ToInteger($input, "$1_name", LEAST, MOST, &value)) SWIG_fail;
  $1 = ($1_ltype)value;
}
%enddef
%python_integer(uint16_t, 0, UINT16_MAX)
%python_integer(int32_t, INT32_MIN, INT32_MAX)
%python_integer(int64_t, INT64_MIN, INT64_MAX)
%python_integer(uint64_t, 0, INT64_MAX)
%python_integer(size_t, 0, INT64_MAX)
%python_integer(uintptr_t, 0, INT64_MAX)
%python_integer(void *, 0, INT64_MAX)
%typemap(out) void * "$result = PyLong_FromVoidPtr($1);"

%typemap(in) const char * "if (!ToText($input, \"$1_name\", (const char **)&$1)) SWIG_fail;"
%typemap(freearg) const char * ""
%typemap(out) const char * "$result = FromText($1);"

%define %python_output(TYPE, VALUE)
%typemap(in, numinputs=0) TYPE * (TYPE value) "$1 = &value;"
%typemap(argout) TYPE * {
  if (!($result = AddOutput($result, VALUE))) SWIG_fail;
}
%enddef
%python_output(bool, PyBool_FromLong(*$1))
%python_output(int32_t, PyLong_FromLong(*$1))
%python_output(uint64_t, PyLong_FromUnsignedLongLong(*$1))

// A route is a tuple, a unique ID is bytes, and a list of ranks is the bytes of an int32 array.
%ignore allfold_route;
%python_output(allfold_route, Py_BuildValue("iis", $1->backend, $1->algorithm, $1->reason))

%ignore allfold_unique_id;
%python_output(allfold_unique_id, PyBytes_FromStringAndSize((char *)$1, sizeof *$1))
%typemap(in) const allfold_unique_id * {
  if (PyBytes_Size($input) != sizeof *$1) SWIG_exception_fail(SWIG_TypeError, "not a unique ID");
  $1 = ($1_ltype)PyBytes_AsString($input);
}
%typemap(argout) const allfold_unique_id * ""

%define %python_array(POINTER, COUNT)
%typemap(in) (POINTER, COUNT) {
  if (!($1 = ($1_ltype)PyBytes_AsString($input))) SWIG_fail;
  $2 = PyBytes_Size($input) / sizeof *$1;
}
%typemap(argout) (POINTER, COUNT) ""
%enddef
%python_array(const int32_t *ranks, size_t rank_count)

// Messages, and the counts of the ranks, are the bytes of their arrays too.
%ignore allfold_message;
%python_array(const allfold_message *sends, size_t send_count)
%python_array(const allfold_message *receives, size_t receive_count)
%typemap(in) const uint64_t * "if (!($1 = ($1_ltype)PyBytes_AsString($input))) SWIG_fail;"
%typemap(argout) const uint64_t * ""

%ignore allfold_norm;
%typemap(in) const allfold_norm * (allfold_norm value) {
  if (PyBytes_Size($input) != sizeof value) SWIG_exception_fail(SWIG_TypeError, "not a norm");
  $1 = memcpy(&value, PyBytes_AsString($input), sizeof value);
}

// The log's context is a number that names a sink, so it has no lifetime to get wrong.
%typemap(in) (allfold_log_callback callback, void *context) {
  $1 = QueueLogLine;
  $2 = PyLong_AsVoidPtr($input);
  if (PyErr_Occurred()) SWIG_fail;
}
%typemap(in, numinputs=0) (allfold_interrupt_callback callback, void *context) {
  $1 = IsInterrupted;
  $2 = NULL;
}

// These are entered with the GIL. The headers above describe them.
%ignore allfold_comm_abort;
%ignore allfold_dtype_with_shape;
%define %python_helper(NAME, FUNCTION, PARAMETERS...)
%noexception FUNCTION;
%rename(NAME) FUNCTION;
PyObject *FUNCTION(PARAMETERS);
%enddef
%python_helper(set_hooks, SetHooks, PyObject *make_error, PyObject *write_log)
%python_helper(interrupt_calls, InterruptCalls, PyObject *comm)
%python_helper(keep, Keep, PyObject *comm, PyObject *object)
%python_helper(abort, Abort, PyObject *comm, PyObject *reason)
%python_helper(open_arena, OpenArena, PyObject *buffer, int32_t device)
%python_helper(close_arena, CloseArena, int32_t number)
%python_helper(flush_log, FlushLog, void)
%python_helper(buffer_address, BufferAddress, PyObject *exporter)
%python_helper(is_writable, IsWritable, void *address)
%python_helper(read_dlpack, ReadDlpack, PyObject *capsule)
%python_helper(allfold_dtype_with_shape, DtypeWithShape, int32_t dtype, PyObject *shape)
