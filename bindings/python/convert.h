// Conversions between Python's values and C's. False or NULL means that an exception is set.
#ifndef ALLFOLD_BINDINGS_PYTHON_CONVERT_H_
#define ALLFOLD_BINDINGS_PYTHON_CONVERT_H_

#include "bindings/python/runtime.h"

bool ToInteger(PyObject* object, const char* name, int64_t least, int64_t most, int64_t* value);
// None is NULL. `object` owns the text.
bool ToText(PyObject* object, const char* name, const char** text);
// Takes both references. A call's first output replaces None, and a second makes a pair.
PyObject* AddOutput(PyObject* result, PyObject* output);

// allfold_dtype_with_shape, where `shape` is the bytes of a uint64 array.
PyObject* DtypeWithShape(int32_t dtype, PyObject* shape);

// The address of a contiguous object with the buffer protocol.
PyObject* BufferAddress(PyObject* exporter);
// Whether the page of host memory at `address` may be written. Its contents stay as they are.
PyObject* IsWritable(void* address);
// Returns (address, shape, strides or None, (type code, bits, lanes, padded), writable). The
// capsule is not consumed, so it keeps the tensor alive and releases it.
PyObject* ReadDlpack(PyObject* capsule);

#endif  // ALLFOLD_BINDINGS_PYTHON_CONVERT_H_
