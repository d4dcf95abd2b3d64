// What a PyTorch memory pool takes its segments from: a buffer, cut up without the other ranks.
//
// PyTorch calls an allocator under its own lock, so these must not take the GIL, and it passes no
// context, so each arena has a function of its own.
#ifndef ALLFOLD_BINDINGS_PYTHON_ARENAS_H_
#define ALLFOLD_BINDINGS_PYTHON_ARENAS_H_

#include "bindings/python/runtime.h"

// Takes over the buffer of the capsule, which is on `device`. Returns the arena's number, and the
// addresses of its two functions in the form of PyTorch's CUDAPluggableAllocator.
PyObject* OpenArena(PyObject* buffer, int32_t device);
// The buffer is freed once no segment of it is in use.
PyObject* CloseArena(int32_t number);

#endif  // ALLFOLD_BINDINGS_PYTHON_ARENAS_H_
