load("//bazel:cc.bzl", "allfold_cc_library")

package(default_visibility = ["//core:above_comm"])

allfold_cc_library(
    name = "comm",
    srcs = [
        "communicator.cc",
        "communicator_setup.cc",
        "communicator_state.cc",
        "lineage.cc",
        "residence.cc",
    ],
    hdrs = [
        "communicator.h",
        "lineage.h",
        "residence.h",
    ],
    deps = [
        "//core/backends",
        "//core/base:trace",
        "//core/device",
        "//core/routing:placement",
    ],
)

allfold_cc_library(
    name = "report",
    srcs = ["report.cc"],
    hdrs = ["report.h"],
    deps = [
        "//core/backends/nccl:library",
        "//core/bootstrap",
        "//core/device",
    ],
)
