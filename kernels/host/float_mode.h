#ifndef ALLFOLD_KERNELS_HOST_FLOAT_MODE_H_
#define ALLFOLD_KERNELS_HOST_FLOAT_MODE_H_

#include <cfenv>
#include <cstdint>

namespace allfold::host {

// While it lives, this thread rounds to nearest even, keeps subnormals and traps on nothing.
// Writing the control register is slow, so that is skipped where the mode is already right.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

#if defined(__x86_64__) || defined(__aarch64__)
  DefaultFloatMode() : saved_(Read()) {
    if (Differs()) Write(kDefault);
  }
  ~DefaultFloatMode() {
    if (Differs()) Write(saved_);
  }

 private:
#ifdef __x86_64__
  static constexpr uint64_t kDefault = 0x1f80;
  static constexpr uint64_t kStatusFlags = 0x3f;
  static uint64_t Read() { return __builtin_ia32_stmxcsr(); }
  static void Write(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<uint32_t>(mode)); }
#else
  static constexpr uint64_t kDefault = 0;
  static constexpr uint64_t kStatusFlags = 0;
  static uint64_t Read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
  bool Differs() const { return (saved_ & ~kStatusFlags) != kDefault; }

  uint64_t saved_;
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

}  // namespace allfold::host

#endif  // ALLFOLD_KERNELS_HOST_FLOAT_MODE_H_
