load("//bazel:cc.bzl", "allfold_cc_library")

package(default_visibility = [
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
