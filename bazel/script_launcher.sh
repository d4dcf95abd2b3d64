#!/bin/bash
# Template that starts the script of a script_test or script_binary, from the root of its runfiles.
export PATH="$PWD/@PROGRAMS@:$PATH"
command=("@INTERPRETER@" "./@SCRIPT@" "$@")
[[ ${XML_OUTPUT_FILE:-} ]] || exec "${command[@]}"

export PYTEST_ADDOPTS="--junitxml=$XML_OUTPUT_FILE -p no:cacheprovider ${PYTEST_ADDOPTS:-}"
[[ ${TESTBRIDGE_TEST_ONLY:-} ]] && PYTEST_ADDOPTS+=" -k ${TESTBRIDGE_TEST_ONLY@Q}"
"${command[@]}"
status=$?
((status == 77)) || exit "$status"
# Bazel has no exit status for a skipped test, so the report says it.
echo '<testsuites><testsuite><testcase name="@SCRIPT@"><skipped/></testcase></testsuite></testsuites>' \
  >"$XML_OUTPUT_FILE"
