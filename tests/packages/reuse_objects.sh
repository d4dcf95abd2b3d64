#!/bin/bash
# Stands in front of a compiler, so that a second build of allfold takes seconds. Where the first
# build has the object file that is asked for, this only preprocesses the source, which still needs
# every header to be where the flags say, and copies that object. All else goes to the compiler.
#
# Usage: reuse_objects.sh FIRST_BUILD COMPILER ARGUMENTS...
set -euo pipefail
first_build=$1 compiler=$2
shift 2

output='' previous='' preprocess=()
for argument; do
  if [[ $previous == -o ]]; then
    output=$argument
  elif [[ $argument != -[co] ]]; then
    preprocess+=("$argument")
  fi
  previous=$argument
done

# As a dependency, allfold has its repository's name in its paths.
object=$first_build/$(sed -E 's,(external/)?allfold[~+]?/,,g' <<<"${output#bazel-out/*/bin/}")
[[ $object == *.o && -f $object ]] || exec "$compiler" "$@"
"$compiler" "${preprocess[@]}" -E -o "$output"
cat "$object" >"$output"
