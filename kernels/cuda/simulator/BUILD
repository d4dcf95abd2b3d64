load("//bazel:cc.bzl", "allfold_cc_library")

allfold_cc_library(
    name = "simulator",
    testonly = True,
    srcs = [
        "grid.cc",
        "grid.h",
        "simulator.cc",
    ],
    hdrs = ["simulator.h"],
    # A fiber's stack is not the thread's, which the checked longjmp refuses.
    copts = [
        "-U_FORTIFY_SOURCE",
        "-O1",
    ],
    visibility = ["//core/backends/cuda:__pkg__"],
    deps = ["//kernels/cuda:protocols"],
)
