// Keeps descriptors 0 to 2 from being handed out in a process that has closed them, as a daemon
// may. Whatever any thread then writes to standard error would go into a socket or shared memory.
#ifndef ALLFOLD_CORE_BASE_STANDARD_DESCRIPTORS_H_
#define ALLFOLD_CORE_BASE_STANDARD_DESCRIPTORS_H_

namespace allfold {

// Call it before anything that may open a descriptor, the start of CUDA or NCCL included. Moving a
// descriptor afterwards would leave a moment in which it is exposed, and cannot reach theirs.
//
// Each of the three that is closed gets a placeholder, for good. That acts as if closed: reads and
// writes fail with EBADF, a new program does not inherit it, and dup2 replaces it.
void ReserveStandardDescriptors();

}  // namespace allfold

#endif  // ALLFOLD_CORE_BASE_STANDARD_DESCRIPTORS_H_
