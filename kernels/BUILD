load("//bazel:cc.bzl", "allfold_cc_library")

allfold_cc_library(
    name = "types",
    hdrs = [
        "norm.h",
        "signature.h",
        "types.h",
    ],
    visibility = [
        "//core:__subpackages__",
        "//kernels:__subpackages__",
        "//tests:__subpackages__",
    ],
)
