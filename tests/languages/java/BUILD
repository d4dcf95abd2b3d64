load("//bazel:script.bzl", "script_binary")
load("//bindings/java:defs.bzl", "java_jar")

java_jar(
    name = "classes",
    srcs = ["Rank.java"],
    deps = ["//bindings/java:allfold"],
)

# Run it from the root of the runfiles.
script_binary(
    name = "rank",
    src = "rank.sh",
    data = [
        ":classes",
        "//bindings/java:allfold",
    ],
    visibility = ["//tests:__subpackages__"],
)
