#include "bindings/python/arenas.h"

#include <pthread.h>

enum { kArenaCount = 64, kSegmentAlignment = 512 };

typedef struct Segment {
  struct Segment* next;
  size_t begin;
  size_t end;
  uint64_t returned;  // When PyTorch gave it back, by `returns`, or 0. Kernels may still use it.
} Segment;

typedef struct Arena {
  allfold_buffer* buffer;  // NULL while the arena is free.
  int32_t device;
  bool open;
  Segment* segments;  // Those that are taken, in ascending order.
} Arena;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Arena arenas[kArenaCount];
static uint64_t returns;

// NULL makes PyTorch empty its cache, try again, and then raise its own error.
static void* Take(Arena* arena, size_t size, int device) {
  char* data = NULL;
  pthread_mutex_lock(&mutex);
  const size_t capacity = allfold_buffer_get_size(arena->buffer);
  if (arena->open && arena->device == device && size != 0 && size <= capacity) {
    size_t begin = 0;
    Segment** link = &arena->segments;
    for (; *link != NULL && (*link)->begin - begin < size; link = &(*link)->next) {
      begin = ((*link)->end + kSegmentAlignment - 1) / kSegmentAlignment * kSegmentAlignment;
    }
    Segment* segment = begin + size <= capacity ? malloc(sizeof *segment) : NULL;
    if (segment != NULL) {
      *segment = (Segment){.next = *link, .begin = begin, .end = begin + size};
      *link = segment;
      data = (char*)allfold_buffer_get_data(arena->buffer) + begin;
    }
  }
  pthread_mutex_unlock(&mutex);
  return data;
}

// Under the mutex. Frees the segments that were returned up to that time.
static void DropSegments(Arena* arena, uint64_t until) {
  for (Segment** link = &arena->segments; *link != NULL;) {
    Segment* segment = *link;
    if (segment->returned != 0 && segment->returned <= until) {
      *link = segment->next;
      free(segment);
    } else {
      link = &segment->next;
    }
  }
}

// Under the mutex. The caller frees the result after it, as that waits for the device.
static allfold_buffer* TakeBufferIfDone(Arena* arena) {
  if (arena->open) return NULL;
  DropSegments(arena, UINT64_MAX);
  if (arena->segments != NULL) return NULL;
  allfold_buffer* buffer = arena->buffer;
  arena->buffer = NULL;
  return buffer;
}

// Freeing a buffer does that. False if there is no memory for one.
static bool WaitForDevice(int32_t device) {
  allfold_buffer* buffer = NULL;
  allfold_error_free(allfold_buffer_new(device, 1, &buffer));
  const bool made = buffer != NULL;
  allfold_buffer_free(buffer);
  return made;
}

// PyTorch gives back memory that kernels may still use, since cudaFree would wait for them.
static void GiveBack(void* data, size_t size, int device, void* stream) {
  (void)size;
  (void)stream;
  Arena* owner = NULL;
  pthread_mutex_lock(&mutex);
  const uint64_t now = ++returns;
  for (Arena* arena = arenas; arena != arenas + kArenaCount; ++arena) {
    const size_t offset = (uintptr_t)data - (uintptr_t)allfold_buffer_get_data(arena->buffer);
    for (Segment* segment = arena->segments; segment != NULL; segment = segment->next) {
      if (segment->begin != offset) continue;
      segment->returned = now;
      owner = arena;
    }
  }
  allfold_buffer* done = owner != NULL ? TakeBufferIfDone(owner) : NULL;
  pthread_mutex_unlock(&mutex);
  allfold_buffer_free(done);
  if (owner == NULL || !WaitForDevice(device)) return;
  pthread_mutex_lock(&mutex);
  DropSegments(owner, now);
  pthread_mutex_unlock(&mutex);
}

// Applies M to the two octal digits of each arena's number.
#define EIGHT(M, h) M(h, 0) M(h, 1) M(h, 2) M(h, 3) M(h, 4) M(h, 5) M(h, 6) M(h, 7)
#define FOR_EACH_ARENA(M) \
  EIGHT(M, 0) EIGHT(M, 1) EIGHT(M, 2) EIGHT(M, 3) EIGHT(M, 4) EIGHT(M, 5) EIGHT(M, 6) EIGHT(M, 7)
#define DEFINE_TAKE(high, low)                                          \
  static void* Take##high##low(size_t size, int device, void* stream) { \
    (void)stream;                                                       \
    return Take(&arenas[0##high##low], size, device);                   \
  }
#define LIST_TAKE(high, low) Take##high##low,

FOR_EACH_ARENA(DEFINE_TAKE)
static void* (*const kTakes[kArenaCount])(size_t, int, void*) = {FOR_EACH_ARENA(LIST_TAKE)};

static void ReleaseNothing(void* pointer) { (void)pointer; }

PyObject* OpenArena(PyObject* buffer, int32_t device) {
  Handle* handle = ToHandle(buffer, "allfold_buffer");
  if (handle == NULL) return NULL;
  int number = 0;
  pthread_mutex_lock(&mutex);
  while (number < kArenaCount && arenas[number].buffer != NULL) ++number;
  if (number < kArenaCount) {
    arenas[number] = (Arena){.buffer = handle->pointer, .device = device, .open = true};
    handle->release = ReleaseNothing;
  }
  pthread_mutex_unlock(&mutex);
  if (number == kArenaCount) {
    Refuse(ALLFOLD_ERROR_CODE_UNSUPPORTED,
           "a process can have %d memory pools; drop one with its tensors, and call "
           "torch.cuda.empty_cache()",
           kArenaCount);
    return NULL;
  }
  return Py_BuildValue("iKK", number, (unsigned long long)(uintptr_t)kTakes[number],
                       (unsigned long long)(uintptr_t)GiveBack);
}

PyObject* CloseArena(int32_t number) {
  PyThreadState* thread = PyEval_SaveThread();
  pthread_mutex_lock(&mutex);
  arenas[number].open = false;
  allfold_buffer* done = TakeBufferIfDone(&arenas[number]);
  pthread_mutex_unlock(&mutex);
  allfold_buffer_free(done);
  PyEval_RestoreThread(thread);
  return Py_NewRef(Py_None);
}
