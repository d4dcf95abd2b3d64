// Optional peers and tools are loaded at run time, so that building needs none of them.
#ifndef ALLFOLD_BENCH_LIBRARY_H_
#define ALLFOLD_BENCH_LIBRARY_H_

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace allfold::bench {

// Never unloaded: these libraries start threads and register exit handlers.
class Library {
 public:
  explicit Library(const std::string& path, int scope = RTLD_LOCAL)
      : handle_(dlopen(path.c_str(), RTLD_NOW | scope)) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread.
    if (handle_ == nullptr) throw std::runtime_error(dlerror());
  }

  template <typename T>
  T* Find(const char* name) const {
    void* address = dlsym(handle_, name);
    if (address == nullptr) throw std::runtime_error(std::string("the library has no ") + name);
    return reinterpret_cast<T*>(address);
  }

 private:
  void* handle_;
};

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_LIBRARY_H_
