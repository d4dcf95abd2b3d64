#!/bin/bash
# Runs the CPU snippets of docs/java.md on two ranks. gpu_test runs the others.
set -euo pipefail
export ALLFOLD_DEVICE=cpu ALLFOLD_TIMEOUT=60s
run=(cli/allfold run -n 2 -- java -XX:TieredStopAtLevel=1
  -cp bindings/java/allfold.jar:bindings/java/tests/programs.jar)

output=$("${run[@]}" Sum)
echo "$output"
[[ $(grep -cF '[3.0, 20.0]' <<<"$output") == 2 ]]
"${run[@]}" Snippets
