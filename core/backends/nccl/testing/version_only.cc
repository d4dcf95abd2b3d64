// A library that claims to be NCCL of FAKE_VERSION, and has nothing else.
extern "C" [[gnu::visibility("default")]] int ncclGetVersion(int* version) {  // NOLINT
  *version = FAKE_VERSION;
  return 0;
}
