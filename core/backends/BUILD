load("//bazel:cc.bzl", "UNOPTIMISED", "allfold_cc_library", "allfold_cc_test")

package(default_visibility = ["//core:above_backends"])

allfold_cc_library(
    name = "backend",
    hdrs = ["backend.h"],
    deps = [
        "//core/bootstrap",
        "//core/routing",
    ],
)

allfold_cc_library(
    name = "startup",
    srcs = ["startup.cc"],
    hdrs = ["startup.h"],
    deps = [
        ":backend",
        "//core/backends/nccl:library",
        "//core/config:agreement",
    ],
)

allfold_cc_library(
    name = "backends",
    srcs = ["backends.cc"],
    hdrs = ["backends.h"],
    deps = [
        ":startup",
        "//core/backends/cuda",
        "//core/backends/host",
        "//core/backends/nccl",
    ],
)

allfold_cc_test(
    name = "routing_test",
    size = "small",
    srcs = ["routing_test.cc"],
    copts = UNOPTIMISED,
    deps = [
        ":startup",
        "//core/base:test_errors",
        "//core/bootstrap:test_ranks",
        "@allfold_tools//:gtest_main",
    ],
)
