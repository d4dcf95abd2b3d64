load("//bazel:cc.bzl", "UNOPTIMISED", "allfold_cc_library", "allfold_cc_test")
load("//bazel:cuda.bzl", "cuda_library")

cuda_library(
    name = "decoder",
    srcs = ["decoder.cu"],
    hdrs = ["decoder.h"],
    deps = ["//bench/gpu:kernels"],
)

allfold_cc_library(
    name = "calls",
    srcs = ["calls.cc"],
    hdrs = ["calls.h"],
    deps = ["//bench/gpu:trace"],
)

allfold_cc_test(
    name = "calls_test",
    size = "small",
    srcs = ["calls_test.cc"],
    copts = UNOPTIMISED,
    deps = [
        ":calls",
        "@allfold_tools//:gtest_main",
    ],
)

allfold_cc_library(
    name = "model",
    srcs = [
        "model.cc",
        "pair.cc",
        "pair.h",
    ],
    hdrs = ["model.h"],
    one_unit = True,
    visibility = ["//bench/gpu:__pkg__"],
    deps = [
        ":calls",
        ":decoder",
        "//bench:suite",
        "//bench/gpu:libraries",
    ],
)
