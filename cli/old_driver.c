// Stands in for the libcuda.so.1 of a driver that is too old for the library's CUDA runtime.

// NOLINTNEXTLINE(readability-identifier-naming): CUDA's name.
__attribute__((visibility("default"))) int cuDriverGetVersion(int* version) {
  *version = 11040;
  return 0;
}
