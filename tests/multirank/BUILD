load("//bazel:cc.bzl", "allfold_cc_binary")
load("//bazel:script.bzl", "script_test")

package(default_testonly = True)

# Scenarios run in the order of these files: those that can share a communicator come first, and
# those that end processes last.
allfold_cc_binary(
    name = "suite",
    # do not sort
    srcs = [
        "all_reduce.cc",
        "collectives.cc",
        "sequences.cc",
        "routes.cc",
        "registration.cc",
        "lifecycle.cc",
        "joining.cc",
        "failure.cc",
        "random_faults.cc",
    ],
    deps = ["//tests/support:fixture"],
)

# Each test target is the part of the suite whose names match its globs. The last match decides.
_PARTS = {
    "cpu_threads": "cpu_threads* !*.Long_* !cpu_threads64.*",
    "cpu_processes": "cpu_processes* cpu_mixed* cpu_threads64.* !*.Long_*",
    "cpu_long": "cpu_*.Long_*",
    "cuda_threads": "cuda_threads* !*.Long_* !*.Failure_* !*.Faults_* !*.Freeing_*",
    "cuda_processes": "cuda_processes* cuda_mixed* !*.Long_* !*.Failure_* !*.Faults_* !*.Freeing_*",
    "cuda_failure": "cuda_*.Failure_* cuda_*.Faults_* cuda_*.Freeing_*",
    "cuda_long": "cuda_*.Long_*",
    "nccl": "nccl_* !*.Failure_* !*.Faults_* !*.Freeing_*",
    "nccl_failure": "nccl_*.Failure_* nccl_*.Faults_* nccl_*.Freeing_*",
}

# The leak tests measure the whole GPU's free memory.
_GPU_TAGS = [
    "exclusive",
    "gpu",
]

[
    script_test(
        name = name + "_test",
        size = "medium",
        src = ":suite",
        args = globs.split(" "),
        env_inherit = [
            "ALLFOLD_NCCL_LIBRARY",
            "MULTIRANK_FAULT_ROUNDS",
            "MULTIRANK_PATIENCE",
        ],
        tags = (["sanitize"] if name == "cpu_threads" else []) if name.startswith("cpu") else _GPU_TAGS,
    )
    for name, globs in _PARTS.items()
]
