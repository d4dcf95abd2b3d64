load("//bazel:cc.bzl", "allfold_cc_library")

allfold_cc_library(
    name = "library",
    srcs = ["library.cc"],
    hdrs = [
        "api.h",
        "library.h",
    ],
    linkopts = ["-ldl"],
    visibility = ["//core:__subpackages__"],
)

allfold_cc_library(
    name = "nccl",
    visibility = ["//core:__subpackages__"],
    deps = [":library"],
)
