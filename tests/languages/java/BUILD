load("//bindings/java:defs.bzl", "java_jar")

java_jar(
    name = "classes",
    srcs = ["Rank.java"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//bindings/java:allfold"],
)
