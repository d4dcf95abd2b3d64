#include "bindings/python/convert.h"

#include <dlpack/dlpack.h>
#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

// Py_buffer joined the stable ABI in 3.11. This older function stays in it, though later headers
// leave it out.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#if PY_VERSION_HEX >= 0x030D0000
PyAPI_FUNC(int) PyObject_AsReadBuffer(PyObject*, const void**, Py_ssize_t*);
#endif

bool ToInteger(PyObject* object, const char* name, int64_t least, int64_t most, int64_t* value) {
  int overflow = 0;
  *value = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (*value == -1 && PyErr_Occurred()) {
    PyErr_Clear();
    PyErr_Format(PyExc_TypeError, "%s must be an integer, not %R", name, object);
    return false;
  }
  if (overflow == 0 && *value >= least && *value <= most) return true;
  return Refuse(ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, "%s is %R, which is out of range", name,
                object);
}

bool ToText(PyObject* object, const char* name, const char** text) {
  *text = NULL;
  if (object == Py_None) return true;
  if (!PyUnicode_Check(object)) {
    PyErr_Format(PyExc_TypeError, "%s must be a string, not %R", name, object);
    return false;
  }
  Py_ssize_t size = 0;
  *text = PyUnicode_AsUTF8AndSize(object, &size);
  if (*text == NULL) return false;
  return strlen(*text) == (size_t)size ||
         Refuse(ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, "%s contains a null character", name);
}

PyObject* AddOutput(PyObject* result, PyObject* output) {
  if (result != Py_None) return Py_BuildValue("NN", result, output);
  Py_DecRef(result);
  return output;
}

PyObject* DtypeWithShape(int32_t dtype, PyObject* shape) {
  const uint64_t* lengths = (const uint64_t*)PyBytes_AsString(shape);
  if (lengths == NULL) return NULL;
  const size_t dimensions = (size_t)PyBytes_Size(shape) / sizeof *lengths;
  return PyLong_FromLong(allfold_dtype_with_shape(dtype, lengths, dimensions));
}

PyObject* BufferAddress(PyObject* exporter) {
  const void* data = NULL;
  Py_ssize_t size = 0;
  if (PyObject_AsReadBuffer(exporter, &data, &size) < 0) return NULL;
  return PyLong_FromVoidPtr((void*)data);
}

PyObject* IsWritable(void* address) {
  // The kernel adds 0 to the word, atomically, and reports what would be a fault here.
  const uintptr_t word = (uintptr_t)address & ~(uintptr_t)(sizeof(uint32_t) - 1);
  uint32_t unused = 0;
  const long result = syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, 0L, word,
                              FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0));
  return PyBool_FromLong(result >= 0 || errno != EFAULT);
}

static PyObject* ToTuple(const int64_t* values, int count) {
  if (values == NULL && count > 0) return Py_NewRef(Py_None);
  PyObject* tuple = PyTuple_New(count);
  for (int i = 0; tuple != NULL && i < count; ++i) {
    PyObject* item = PyLong_FromLongLong(values[i]);
    if (item == NULL || PyTuple_SetItem(tuple, i, item) < 0) Py_CLEAR(tuple);
  }
  return tuple;
}

static PyObject* Describe(const DLTensor* tensor, uint64_t flags) {
  if (tensor->ndim < 0 || (tensor->ndim > 0 && tensor->shape == NULL)) {
    Refuse(ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, "the DLPack tensor has no shape");
    return NULL;
  }
  // What is written to a copy would be lost.
  const bool writable = !(flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED));
  const bool padded = flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED;
  const unsigned long long address = (uintptr_t)tensor->data + tensor->byte_offset;
  return Py_BuildValue("KNN(iiiN)N", address, ToTuple(tensor->shape, tensor->ndim),
                       ToTuple(tensor->strides, tensor->ndim), tensor->dtype.code,
                       tensor->dtype.bits, tensor->dtype.lanes, PyBool_FromLong(padded),
                       PyBool_FromLong(writable));
}

PyObject* ReadDlpack(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor")) {
    const DLManagedTensor* managed = PyCapsule_GetPointer(capsule, "dltensor");
    return Describe(&managed->dl_tensor, 0);
  }
  if (!PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    Refuse(ALLFOLD_ERROR_CODE_INVALID_ARGUMENT,
           "__dlpack__ returned %R, which is not an unused DLPack capsule", capsule);
    return NULL;
  }
  const DLManagedTensorVersioned* managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    Refuse(ALLFOLD_ERROR_CODE_UNSUPPORTED, "the array uses DLPack %u", managed->version.major);
    return NULL;
  }
  return Describe(&managed->dl_tensor, managed->flags);
}
