#!/bin/bash
# Prints what Java adds to the C call, for each kind of memory.
set -euo pipefail
nanoseconds=$(bench/bindings/java/baseline)
exec java -cp bindings/java/allfold.jar:bench/bindings/java/classes.jar Overhead "$nanoseconds"
