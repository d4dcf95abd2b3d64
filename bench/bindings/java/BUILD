load("//bazel:cc.bzl", "allfold_cc_binary")
load("//bazel:script.bzl", "script_binary")
load("//bindings/java:defs.bzl", "java_jar")

allfold_cc_binary(
    name = "baseline",
    srcs = ["baseline.c"],
    deps = ["//capi:allfold"],
)

java_jar(
    name = "classes",
    srcs = ["Overhead.java"],
    deps = ["//bindings/java:allfold"],
)

script_binary(
    name = "java",
    src = "overhead.sh",
    data = [
        ":baseline",
        ":classes",
        "//bindings/java:allfold",
    ],
)
