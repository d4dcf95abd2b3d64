load("//bazel:cc.bzl", "allfold_cc_binary")
load("//bazel:cuda.bzl", "cuda_library")

# These need the wheels of requirements.txt, which ./dev bench fetches. Each engine's kernels get
# that engine's own flags.
FLAGS = [
    "-O3",
    "--fmad=true",
    "-DNDEBUG",
    "-w",
]

cuda_library(
    name = "flashinfer",
    srcs = [
        "peers.h",
        "trtllm.cu",
        "vllm.cu",
    ],
    copts = FLAGS + [
        "--use_fast_math",
        "-DFLASHINFER_LOGGING_H_",  # Leaves out spdlog, which these kernels do not use.
    ],
    tags = ["manual"],
    deps = [
        "//bench/gpu:kernels",
        "@allfold_engines//:flashinfer",
    ],
)

cuda_library(
    name = "sglang",
    srcs = [
        "peers.h",
        "sglang.cu",
    ],
    copts = FLAGS,
    tags = ["manual"],
    deps = [
        "//bench/gpu:kernels",
        "@allfold_engines//:sglang",
    ],
)

allfold_cc_binary(
    name = "gpu_bench",
    srcs = [
        "entries.cc",
        "peers.h",
    ],
    tags = ["manual"],
    deps = [
        ":flashinfer",
        ":sglang",
        "//bench/gpu:harness",
    ],
)
