load("//bazel:cc.bzl", "UNOPTIMISED", "allfold_cc_library", "allfold_cc_test")

exports_files(
    [
        "backend.h",
        "lower_level.h",
    ],
    visibility = ["//core/backends:__pkg__"],
)

allfold_cc_library(
    name = "launches",
    srcs = ["launches.cc"],
    hdrs = ["launches.h"],
    deps = [
        "//core/config",
        "//kernels/cuda:protocols",
    ],
)

allfold_cc_library(
    name = "referee",
    srcs = ["referee.cc"],
    hdrs = ["referee.h"],
    deps = [
        "//core/base",
        "//kernels/cuda:protocols",
    ],
)

allfold_cc_test(
    name = "referee_test",
    size = "small",
    srcs = ["referee_test.cc"],
    copts = UNOPTIMISED,
    deps = [
        ":referee",
        "@allfold_tools//:gtest_main",
    ],
)

allfold_cc_library(
    name = "symmetric_memory",
    srcs = ["symmetric_memory.cc"],
    hdrs = ["symmetric_memory.h"],
    deps = [
        "//core/bootstrap",
        "//core/device",
    ],
)

allfold_cc_test(
    name = "symmetric_memory_test",
    size = "small",
    srcs = ["symmetric_memory_test.cc"],
    tags = ["gpu"],
    deps = [
        ":symmetric_memory",
        "//core/bootstrap:test_ranks",
        "//tests/support:reference",
        "@allfold_tools//:gtest_main",
    ],
)

allfold_cc_library(
    name = "cuda",
    srcs = [
        "backend.cc",
        "connect.cc",
        "connect.h",
        "imports.cc",
        "imports.h",
        "lower_level.cc",
        "pages.cc",
        "pages.h",
        "registry.cc",
        "registry.h",
        "resources.cc",
        "resources.h",
        "state_pool.cc",
        "state_pool.h",
    ],
    hdrs = [
        "backend.h",
        "lower_level.h",
    ],
    one_unit = True,
    visibility = ["//core/backends:__pkg__"],
    deps = [
        ":launches",
        ":referee",
        ":symmetric_memory",
        "//core/backends:backend",
        "//core/device",
        "//kernels/cuda",
    ],
)

allfold_cc_test(
    name = "protocol_test",
    size = "medium",
    srcs = [
        "pipes_test.cc",
        "protocol_test.cc",
        "simulated_ranks.h",
    ],
    one_unit = True,
    deps = [
        ":launches",
        "//kernels/cuda/simulator",
        "//tests/support:reference",
        "@allfold_tools//:gtest_main",
    ],
)
