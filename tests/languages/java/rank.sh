#!/bin/bash
exec java -XX:TieredStopAtLevel=1 -cp bindings/java/allfold.jar:tests/languages/java/classes.jar Rank "$@"
