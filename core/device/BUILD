load("//bazel:cc.bzl", "allfold_cc_library")

package(default_visibility = [
    "//core:__subpackages__",
    "//tests:__subpackages__",
])

allfold_cc_library(
    name = "device",
    srcs = ["runtime.cc"],
    hdrs = ["runtime.h"],
    deps = [
        "//core:base",
        "@allfold_cuda//:cudart",
    ],
)
