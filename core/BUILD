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
        "//core/host",
        "//core/nccl",
    ],
)

allfold_cc_library(
    name = "communicator",
    srcs = [
        "agreement.cc",
        "communicator.cc",
        "communicator_setup.cc",
        "communicator_state.cc",
        "lineage.cc",
        "placement.cc",
        "residence.cc",
        "startup.cc",
        "trace.cc",
        "trace.h",
    ],
    hdrs = [
        "agreement.h",
        "communicator.h",
        "lineage.h",
        "placement.h",
        "residence.h",
        "startup.h",
    ],
    deps = [
        ":arguments",
        ":backend",
        ":backends",
        ":base",
        ":options",
        ":routing",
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
