load("//bazel:script.bzl", "script_test")
load("//bindings/java:defs.bzl", "java_jar")

_JAR = "//bindings/java:allfold"

script_test(
    name = "junit_test",
    src = "junit_test.sh",
    data = glob(["allfold/*.java"]) + [
        "//bindings/java:allfold-sources",
        "//bindings/java:pom",
        "//capi:allfold.h",
        _JAR,
    ],
)

genrule(
    name = "snippets",
    srcs = [
        "snippets.awk",
        "//docs:java.md",
    ],
    outs = ["Snippets.java"],
    cmd = "awk -f $(SRCS) >$@",
)

# The programs that need no JUnit, and so can travel in the GPU bundle.
java_jar(
    name = "programs",
    srcs = [
        "GpuCheck.java",
        "allfold/Ranks.java",
        ":snippets",
    ],
    deps = [_JAR],
)

script_test(
    name = "docs_test",
    size = "small",
    src = "docs_test.sh",
    data = [
        ":programs",
        "//cli:allfold",
        _JAR,
    ],
)

script_test(
    name = "gpu_test",
    size = "small",
    src = "gpu_test.sh",
    data = [
        ":programs",
        _JAR,
    ],
    tags = ["gpu"],
)
