// libFuzzer's entry point for the message parser and the ID decoder.
#ifndef ALLFOLD_CORE_BOOTSTRAP_FUZZ_H_
#define ALLFOLD_CORE_BOOTSTRAP_FUZZ_H_

#include <cstddef>
#include <cstdint>

// Aborts if an input breaks an invariant of either.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

#endif  // ALLFOLD_CORE_BOOTSTRAP_FUZZ_H_
