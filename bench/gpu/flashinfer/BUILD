load("//bazel:cc.bzl", "allfold_cc_binary")
load("//bazel:cuda.bzl", "cuda_library")

# These need the FlashInfer wheel, which ./dev bench fetches. The flags are FlashInfer's own.
cuda_library(
    name = "peers",
    srcs = [
        "peers.h",
        "trtllm.cu",
        "vllm.cu",
    ],
    copts = [
        "-O3",
        "--use_fast_math",
        "--fmad=true",
        "-DNDEBUG",
        "-DFLASHINFER_LOGGING_H_",  # Leaves out spdlog, which these kernels do not use.
        "-w",
    ],
    tags = ["manual"],
    deps = [
        "//bench/gpu:kernels",
        "@allfold_flashinfer//:headers",
    ],
    alwayslink = True,
)

allfold_cc_binary(
    name = "gpu_bench",
    tags = ["manual"],
    deps = [
        ":peers",
        "//bench/gpu:harness",
    ],
)
