load("//bazel:cc.bzl", "allfold_cc_library", "allfold_cc_test")

package(default_visibility = [
    "//capi:__pkg__",
    "//core:__subpackages__",
    "//tests:__subpackages__",
])

allfold_cc_library(
    name = "base",
    srcs = [
        "call.cc",
        "error.cc",
        "health.cc",
    ],
    hdrs = [
        "call.h",
        "error.h",
        "health.h",
        "log.h",
        "settings.h",
        "topology.h",
    ],
    deps = ["//kernels:types"],
)

allfold_cc_library(
    name = "backend",
    hdrs = ["backend.h"],
    deps = [
        ":base",
        "//core/bootstrap",
    ],
)

allfold_cc_library(
    name = "options",
    srcs = [
        "options.cc",
        "parse.cc",
        "parse.h",
    ],
    hdrs = ["options.h"],
    deps = [":base"],
)

allfold_cc_library(
    name = "arguments",
    srcs = ["arguments.cc"],
    hdrs = ["arguments.h"],
    deps = [":base"],
)

allfold_cc_library(
    name = "routing",
    srcs = [
        "routing.cc",
        "switch_points.cc",
    ],
    hdrs = [
        "routing.h",
        "switch_points.h",
    ],
    deps = [
        ":base",
        "//core/host",
    ],
)

allfold_cc_library(
    name = "backends",
    srcs = ["backends.cc"],
    hdrs = ["backends.h"],
    deps = [
        ":backend",
        ":base",
        "//core/cuda",
        "//core/host",
        "//core/nccl",
    ],
)

allfold_cc_library(
    name = "startup",
    srcs = [
        "agreement.cc",
        "startup.cc",
    ],
    hdrs = [
        "agreement.h",
        "startup.h",
    ],
    deps = [
        ":arguments",
        ":backend",
        ":base",
        ":options",
        ":routing",
        "//core/bootstrap",
        "//core/nccl:library",
    ],
)

allfold_cc_library(
    name = "communicator",
    srcs = [
        "communicator.cc",
        "communicator_setup.cc",
        "communicator_state.cc",
        "lineage.cc",
        "placement.cc",
        "residence.cc",
        "trace.cc",
        "trace.h",
    ],
    hdrs = [
        "communicator.h",
        "lineage.h",
        "placement.h",
        "residence.h",
    ],
    deps = [
        ":arguments",
        ":backend",
        ":backends",
        ":base",
        ":options",
        ":routing",
        ":startup",
        "//core/bootstrap",
        "//core/device",
        "//core/nccl:library",
        "@allfold_cuda//:headers",
    ],
)

allfold_cc_library(
    name = "report",
    srcs = ["report.cc"],
    hdrs = ["report.h"],
    deps = [
        ":base",
        ":options",
        "//core/bootstrap",
        "//core/device",
        "//core/nccl:library",
    ],
)

allfold_cc_library(
    name = "test_errors",
    testonly = True,
    hdrs = ["test_errors.h"],
    deps = [
        ":base",
        "@allfold_tools//:gtest",
    ],
)

allfold_cc_test(
    name = "core_test",
    size = "small",
    srcs = [
        "arguments_test.cc",
        "options_test.cc",
        "routing_test.cc",
    ],
    # Optimising these would take longer than running them.
    copts = [
        "-O0",
        "-U_FORTIFY_SOURCE",
    ],
    deps = [
        ":arguments",
        ":options",
        ":routing",
        ":startup",
        ":test_errors",
        "//core/bootstrap:test_ranks",
        "@allfold_tools//:gtest_main",
    ],
)
