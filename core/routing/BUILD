load("//bazel:cc.bzl", "allfold_cc_library")

package(default_visibility = ["//core:above_routing"])

allfold_cc_library(
    name = "routing",
    srcs = [
        "routing.cc",
        "switch_points.cc",
    ],
    hdrs = [
        "routing.h",
        "switch_points.h",
        "topology.h",
    ],
    deps = [
        "//core/call",
        "//core/config",
    ],
)

allfold_cc_library(
    name = "placement",
    srcs = ["placement.cc"],
    hdrs = ["placement.h"],
    deps = [
        ":routing",
        "//core/bootstrap:channel",
        "//core/device",
    ],
)
