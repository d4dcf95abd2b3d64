load("//bazel:cc.bzl", "allfold_cc_library")
load("//bazel:cuda.bzl", "cuda_library")

# The protocols, as code for both the GPU and the simulator.
allfold_cc_library(
    name = "protocols",
    srcs = [
        "plan.cc",
        "relay_plan.cc",
    ],
    hdrs = [
        "case.h",
        "chunked.h",
        "direct.h",
        "exchange.h",
        "fold.h",
        "lane.h",
        "layout.h",
        "machine.h",
        "mailbox.h",
        "one_shot.h",
        "pipes.h",
        "plan.h",
        "push.h",
        "relay.h",
        "relay_plan.h",
        "rms_norm.h",
        "row_norm.h",
        "row_push.h",
        "row_sum.h",
        "row_tile.h",
        "select.h",
        "span.h",
        "tile.h",
        "two_shot.h",
        "watchdog.h",
    ],
    visibility = [
        ":__subpackages__",
        "//core/backends/cuda:__pkg__",
    ],
    deps = ["//kernels:types"],
)

cuda_library(
    name = "cuda",
    srcs = [
        "chunked.cu",
        "control.cu",
        "entry.cuh",
        "exchange.cu",
        "launch.cu",
        "local.cu",
        "one_shot.cu",
        "pipes.cu",
        "ptx.cuh",
        "relay.cu",
        "remap_check.cu",
        "rms_norm.cu",
        "two_shot.cu",
    ],
    hdrs = [
        "launch.h",
        "local.h",
        "remap_check.h",
    ],
    visibility = ["//core/backends:__subpackages__"],
    deps = [":protocols"],
)
