load("//bazel:cc.bzl", "allfold_cc_test")
load("//bazel:script.bzl", "script_test")

allfold_cc_test(
    name = "c_program_test",
    size = "small",
    srcs = ["c_program_test.c"],
    conlyopts = [
        "-std=c99",
        "-Wpedantic",
    ],
    linkopts = ["-ldl"],
    deps = ["//capi:allfold"],
)

script_test(
    name = "library_test",
    size = "small",
    src = "library_test.py",
    data = [
        "//capi:allfold.h",
        "//capi:liballfold.so.1",
    ],
)
