load("//bazel:cc.bzl", "allfold_cc_library", "allfold_cc_test")

allfold_cc_library(
    name = "host",
    srcs = [
        "backend.cc",
        "buffers.cc",
        "buffers.h",
    ],
    hdrs = [
        "backend.h",
    ],
    one_unit = True,
    visibility = ["//core/backends:__subpackages__"],
    deps = [
        ":collectives",
        ":pipes",
        ":segment",
        "//core/backends:backend",
        "//core/config",
        "//kernels/host",
    ],
)

# What the UCX back end uses too.
allfold_cc_library(
    name = "parts",
    hdrs = [
        "doorbell.h",
        "outputs.h",
    ],
    visibility = ["//core/backends/ucx:__pkg__"],
    deps = [
        "//core/call",
        "//kernels/host",
    ],
)

allfold_cc_library(
    name = "collectives",
    srcs = [
        "collectives.cc",
        "exchange.cc",
    ],
    hdrs = [
        "collectives.h",
        "exchange.h",
        "presence.h",
        "windows.h",
    ],
    one_unit = True,
    deps = [
        ":parts",
        "//core/backends/messages:waiting",
        "//core/config",
        "//kernels/host",
    ],
)

allfold_cc_library(
    name = "pipes",
    srcs = ["pipes.cc"],
    hdrs = ["pipes.h"],
    deps = [
        ":ring",
        ":segment",
    ],
)

allfold_cc_library(
    name = "ring",
    srcs = ["ring.cc"],
    hdrs = ["ring.h"],
    deps = [
        ":collectives",
        "//core/backends/messages",
    ],
)

allfold_cc_library(
    name = "segment",
    srcs = ["segment.cc"],
    hdrs = ["segment.h"],
    linkopts = ["-lrt"],
    deps = [
        ":collectives",
        "//core/bootstrap",
    ],
)

allfold_cc_test(
    name = "protocol_test",
    size = "medium",
    srcs = ["protocol_test.cc"],
    tags = ["sanitize"],
    deps = [
        ":collectives",
        ":ring",
        "//tests/support:reference",
        "@allfold_tools//:gtest_main",
    ],
)

allfold_cc_test(
    name = "backend_test",
    size = "medium",
    srcs = ["backend_test.cc"],
    deps = [
        ":host",
        ":segment",
        "//core/bootstrap:test_ranks",
        "@allfold_tools//:gtest_main",
    ],
)
