#!/bin/bash
# Takes SWIG's output. Under `bazel run` it copies the files into the checkout; as a test it fails
# if the committed ones differ.
set -euo pipefail

for generated in "$@"; do
  committed=bindings/go/internal/capi/$(basename "$generated")
  if [[ ${BUILD_WORKSPACE_DIRECTORY:-} ]]; then
    install -m 644 "$generated" "$BUILD_WORKSPACE_DIRECTORY/$committed"
  elif ! diff -u "$committed" "$generated"; then
    echo "$committed is stale; run ./dev bazel run //bindings/go:generate"
    exit 1
  fi
done
