load("//bazel:cc.bzl", "allfold_cc_library")

allfold_cc_library(
    name = "host",
    srcs = [
        "avx2.cc",
        "avx512.cc",
        "float_mode.h",
        "kernels.cc",
        "loops.h",
        "portable.cc",
        "vector_formats.h",
        "vector_reduce.h",
        "vector_rms_norm.h",
    ],
    hdrs = ["kernels.h"],
    visibility = ["//core:__subpackages__"],
    deps = ["//kernels:types"],
)
