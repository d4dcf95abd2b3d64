#!/usr/bin/env bash
# Cross-compiles the CPU-only library for 64-bit Arm, and runs its tests under qemu-user. That shows
# the arithmetic and the system calls, but keeps this machine's order of memory accesses.
# Arguments go to Bazel.
set -euo pipefail
source tools/environment.sh
googletest=${GOOGLETEST_SOURCE:-/usr/src/googletest}
[[ -d $googletest/googlemock ]] ||
  die "conda-forge's GoogleTest is not for Arm; install Debian's googletest, or set GOOGLETEST_SOURCE"
use_compiler tests/integration/aarch64-environment.yml
prefix=$(conda_environment tests/integration/aarch64-environment.yml)

# What @allfold_tools is made from: this machine's programs, and GoogleTest for Arm.
tools=$prefix/tools-${ALLFOLD_TOOLS##*/}
if [[ ! -e $tools/.complete ]]; then
  rm -rf "$tools"
  mkdir -p "$tools"/{include,lib}
  ln -s "$ALLFOLD_TOOLS/bin" "$tools"
  ln -s "$ALLFOLD_TOOLS"/include/{CLI,nlohmann} "$googletest"/google{mock,test}/include/* "$tools/include"
  for source in "$googletest"/google{mock/src/gmock-all,test/src/gtest{-all,_main}}.cc; do
    name=$(basename "$source" .cc)
    "$CXX" -std=c++20 -fPIC -I"$tools/include" -I"${source%/src/*}" -c "$source" -o "$tools/$name.o"
    ar rcs "$tools/lib/lib${name%-all}.a" "$tools/$name.o"
  done
  touch "$tools/.complete"
fi

qemu=$prefix/bin/qemu-execve-aarch64
emulator=(env "QEMU_EXECVE=$qemu" "QEMU_LD_PREFIX=$(gcc -print-sysroot)" "$qemu")
flags=(
  --//bazel:cuda=false --repo_env=ALLFOLD_TOOLS="$tools" --run_under="${emulator[*]}"
  --linkopt="-Wl,-rpath,$(dirname "$(gcc -print-libgcc-file-name)")" "$@"
)
mapfile -t tests < <(bazel query --repo_env=ALLFOLD_TOOLS="$tools" \
  'kind(cc_test, //kernels/host/... + //core/backends/host/... + //core/call/...) - attr(tags, manual, //...)')
status=0
bazel test --test_timeout=1800 "${flags[@]}" "${tests[@]}" || status=1
# qemu-user ignores MADV_DONTFORK, so a forked child keeps the ranks' memory.
MULTIRANK_PATIENCE=10 bazel run "${flags[@]}" //tests/multirank:suite -- 'cpu_threads3.*' 'cpu_processes2.*' \
  '!*.Long_*' '!*.Process_AForkedChildCanOnlyFree*' || status=1
exit "$status"
