load("//bazel:cc.bzl", "allfold_cc_binary", "allfold_cc_library")
load("//bazel:cuda.bzl", "cuda_library")

package(default_visibility = ["//bench:__subpackages__"])

allfold_cc_library(
    name = "team",
    srcs = ["team.cc"],
    hdrs = [
        "contender.h",
        "team.h",
    ],
    deps = [
        "//bazel:cudart",
        "//bench:common",
    ],
)

cuda_library(
    name = "kernels",
    srcs = ["kernels.cu"],
    hdrs = ["kernels.h"],
    deps = [":team"],
)

allfold_cc_library(
    name = "libraries",
    srcs = ["nccl_library.cc"],
    hdrs = [
        "build.h",
        "nccl_library.h",
    ],
    deps = [":team"],
)

allfold_cc_library(
    name = "trace",
    srcs = ["trace.cc"],
    hdrs = ["trace.h"],
    deps = ["//bench:library"],
)

# Everything but EngineEntries().
allfold_cc_library(
    name = "harness",
    srcs = [
        "floors.cc",
        "main.cc",
        "measure.cc",
        "nccl.cc",
        "ours.cc",
    ],
    one_unit = True,
    deps = [
        ":kernels",
        ":libraries",
        ":trace",
        "//bench:suite",
        "//bench/gpu/model",
    ],
    alwayslink = True,
)

allfold_cc_binary(
    name = "gpu_bench",
    srcs = ["no_engines.cc"],
    deps = [":harness"],
)
