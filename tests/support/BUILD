load("//bazel:cc.bzl", "WITHOUT_TSAN", "allfold_cc_library")
load("//bazel:cuda.bzl", "cuda_library")
load("//bazel:settings.bzl", "if_cuda")

package(default_testonly = True)

allfold_cc_library(
    name = "reference",
    srcs = ["reference.cc"],
    hdrs = ["reference.h"],
    copts = WITHOUT_TSAN,
    visibility = ["//visibility:public"],
    deps = ["//client:reference"],
)

cuda_library(
    name = "device_kernels",
    srcs = ["device_kernels.cu"],
    hdrs = ["device_kernels.h"],
)

filegroup(
    name = "device",
    srcs = if_cuda(
        ["device.cc"],
        ["device_without_cuda.cc"],
    ),
)

allfold_cc_library(
    name = "device_deps",
    deps = if_cuda([":device_kernels"]),
)

# Runs scenarios on ranks, and has the program's main function.
allfold_cc_library(
    name = "fixture",
    srcs = [
        "batch.cc",
        "board.cc",
        "check.cc",
        "hosts.cc",
        "hosts.h",
        "letters.cc",
        "main.cc",
        "memory.cc",
        "rank.cc",
        "scenario.cc",
        "team.cc",
        "team.h",
        "usage.cc",
        "worker.cc",
        ":device",
    ],
    hdrs = [
        "batch.h",
        "board.h",
        "check.h",
        "device.h",
        "letters.h",
        "rank.h",
        "scenario.h",
        "usage.h",
    ],
    one_unit = True,
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":device_deps",
        ":reference",
        "//capi:allfold",
        "//client:api",
        "@allfold_tools//:gtest",
    ],
)
