#!/bin/bash
exec java -Xcheck:jni -cp bindings/java/allfold.jar:bindings/java/tests/programs.jar GpuCheck
