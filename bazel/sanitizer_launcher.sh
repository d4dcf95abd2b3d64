#!/bin/sh
# Template that starts a test built with a sanitizer. Options set by the test come last and win.
export ASAN_OPTIONS="allocator_may_return_null=1:protect_shadow_gap=0:${ASAN_OPTIONS:-}"
export TSAN_OPTIONS="allocator_may_return_null=1:halt_on_error=1:die_after_fork=0:${TSAN_OPTIONS:-}"
export UBSAN_OPTIONS="print_stacktrace=1:${UBSAN_OPTIONS:-}"
# Sanitized runs cover the host code. The driver and the kernels are not instrumented.
export CUDA_VISIBLE_DEVICES=

# The runtimes of g++ 12 and 13 cannot start under the address randomisation of recent kernels.
if setarch -R true 2>/dev/null; then
  exec setarch -R "./@TEST@" "$@"
fi
exec "./@TEST@" "$@"
