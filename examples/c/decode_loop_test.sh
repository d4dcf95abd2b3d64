#!/usr/bin/env bash
# Runs the example, which checks its own results, at two ranks on the given device.
set -euo pipefail
allfold=$1 example=$2 device=$3
export ALLFOLD_TIMEOUT=20s
[[ $device == cuda ]] || export CUDA_VISIBLE_DEVICES=

output=$(timeout 50 "$allfold" run -n 2 -- "$example")
echo "$output"
case "$device: $output" in
  "cpu: Decoded 8 tokens on the CPU." | "cuda: Decoded 8 tokens with a graph.") ;;
  "cuda: Decoded 8 tokens on the CPU.") exit 77 ;;
  *) exit 1 ;;
esac
