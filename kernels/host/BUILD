load("//bazel:cc.bzl", "allfold_cc_library", "allfold_cc_test")

allfold_cc_library(
    name = "host",
    srcs = [
        "avx2.cc",
        "avx512.cc",
        "float_mode.h",
        "kernels.cc",
        "loops.h",
        "neon.cc",
        "portable.cc",
        "vector_formats.h",
        "vector_reduce.h",
        "vector_rms_norm.h",
    ],
    hdrs = [
        "kernels.h",
        "prefetch.h",
    ],
    visibility = ["//core:__subpackages__"],
    deps = ["//kernels:types"],
)

# It needs no GPU. The tag takes it to GPU hosts, whose CPUs are the likeliest to have AVX-512.
allfold_cc_test(
    name = "kernels_test",
    size = "small",
    srcs = ["kernels_test.cc"],
    tags = ["gpu"],
    deps = [
        ":host",
        "//tests/support:reference",
        "@allfold_tools//:gtest_main",
    ],
)
