#!/bin/bash
# JUnit is the system's and may be absent, so the tests are compiled here and not by a rule.
set -euo pipefail
junit=/usr/share/java/junit4.jar
if [[ ! -f $junit ]]; then
  echo "skipped: $junit is missing; install Debian's junit4"
  exit 77
fi
path=bindings/java/allfold.jar:$junit:/usr/share/java/hamcrest.jar:$TEST_TMPDIR/classes
javac -J-XX:TieredStopAtLevel=1 --release=17 -encoding UTF-8 -proc:none -cp "$path" \
  -d "$TEST_TMPDIR/classes" bindings/java/tests/allfold/*.java

mapfile -t classes < <(basename -s .java bindings/java/tests/allfold/*Test.java)
java -Xcheck:jni -Xmx256m -XX:TieredStopAtLevel=1 -Djava.io.tmpdir="$TEST_TMPDIR" -cp "$path" \
  allfold.XmlRunner "${classes[@]}" | tee "$TEST_TMPDIR/output"
# -Xcheck:jni reports lesser misuse of JNI without failing.
if grep -q 'WARNING.*\(JNI\|native method\)' "$TEST_TMPDIR/output"; then exit 1; fi
