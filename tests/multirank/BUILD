load("//bazel:cc.bzl", "allfold_cc_binary")
load("//bazel:script.bzl", "script_binary", "script_test")

package(default_testonly = True)

# Scenarios run in the order of these files: those that can share a communicator come first, and
# those that end processes last.
allfold_cc_binary(
    name = "suite",
    # do not sort
    srcs = [
        "all_reduce.cc",
        "collectives.cc",
        "messages.cc",
        "sequences.cc",
        "graph_order.cc",
        "routes.cc",
        "registration.cc",
        "lifecycle.cc",
        "joining.cc",
        "process.cc",
        "symmetric.cc",
        "two_levels.cc",
        "message_failure.cc",
        "failure.cc",
        "random_faults.cc",
        "fault_plan.cc",
        "fault_plan.h",
        "stall.h",
    ],
    one_unit = True,
    deps = ["//tests/support:fixture"],
)

script_binary(
    name = "soak",
    src = "soak.py",
    data = [":suite"],
    tags = ["gpu-tool"],
)

# These measure the whole GPU's free memory, so nothing else may run beside them.
_MEMORY = [
    "Leaks_*",
    "Long_Thousand*",
    "Restart_ShutdownFinishesCallsAndReturnsTheMemory",
]

# Each test target is the part of the suite whose names match its globs. The last match decides.
_CPU_PARTS = {
    "cpu_threads": "cpu_threads* !*.Long_* !cpu_threads64.*",
    "cpu_processes": "cpu_processes* cpu_mixed* cpu_threads64.* !*.Long_* !*.Faults_*",
    "cpu_faults": "cpu_processes*.Faults_* cpu_hosts*",
    "cpu_long": "cpu_*.Long_*",
    # Three ranks, of which two share a machine, use both kinds of link at once.
    "ucx": "ucx_threads3_interleaved.* !*.AllReduce_Every16* !*.AllReduce_Sent* !*.RmsNorm_EveryWidth " +
           "ucx_threads2.Leaks_* ucx_threads2.Routes_* ucx_threads2.RmsNorm_Many* ucx_*.WaitTime_* " +
           "!ucx_*4.WaitTime_* ucx_threads67* ucx_processes2.Process_AFork* ucx_processes2.Freeing_* " +
           "ucx_processes4_interleaved.Failure_* ucx_processes3_uneven.Faults_*",
    "ucx_threads": "ucx_threads3_interleaved.Collectives_* ucx_threads3_interleaved.Messages_* " +
                   "ucx_threads3_interleaved.Freeing_* ucx_threads3_interleaved.Failure_Abort*",
    "ucx_all": "ucx_*",
}

_GPU_PARTS = {
    "cuda_threads": "cuda_threads* !*.Long_* !*.Failure_* !*.Faults_* !*.Freeing_* !*.GraphOrder_*",
    # In processes that have made few streams, so that no two ranks' graphs come to share a queue.
    "cuda_graph_order": "cuda_threads*.GraphOrder_*",
    "cuda_processes": "cuda_processes* cuda_mixed* !*.Long_* !*.Failure_* !*.Faults_* !*.Freeing_*",
    "cuda_failure": "cuda_*.Failure_* cuda_*.Faults_* cuda_*.Freeing_*",
    # A sample. With ALLFOLD_WORKSPACE_MEMORY=host in the environment every part runs there.
    "cuda_host_memory": "cuda_threads[238].AllReduce_LargerThan* cuda_threads3.Collectives_Large* " +
                        "cuda_threads3.Messages_AllPairs* cuda_threads3.Failure_MismatchedCalls* " +
                        "cuda_threads3.Registration_Scope* cuda_threads8.Joining_* cuda_processes2.Smoke_*",
    "cuda_long": "cuda_*.Long_*",
    "nccl": "nccl_* !*.Failure_* !*.Faults_* !*.Freeing_* !*.Manual_*",
    "nccl_failure": "nccl_*.Failure_* nccl_*.Faults_* nccl_*.Freeing_*",
}

_PARTS = {name: globs.split(" ") for name, globs in _CPU_PARTS.items()} | {
    name: globs.split(" ") + ["!*." + scenario for scenario in _MEMORY]
    for name, globs in _GPU_PARTS.items()
} | {"gpu_memory": ["*." + scenario for scenario in _MEMORY] + [
    "!cpu_*",
    "!ucx_*",
]}

_TAGS = {name: ["gpu"] for name in _GPU_PARTS} | {
    "cpu_threads": ["sanitize"],
    "ucx_all": ["manual"],
    "ucx_threads": ["sanitize"],
    "gpu_memory": [
        "exclusive",
        "gpu",
    ],
}

[
    script_test(
        name = name + "_test",
        size = "enormous" if name == "ucx_all" else "medium",
        src = ":suite",
        args = globs,
        env = {"ALLFOLD_WORKSPACE_MEMORY": "host"} if name == "cuda_host_memory" else {},
        env_inherit = [
            "ALLFOLD_NCCL_LIBRARY",
            "ALLFOLD_UCX_LIBRARY",
            "ALLFOLD_WORKSPACE_MEMORY",
            "DEV_UCX_PREFIX",
            "MULTIRANK_FAULT_ROUNDS",
            "MULTIRANK_FIRST_ROUND",
            "MULTIRANK_PATIENCE",
        ],
        tags = _TAGS.get(name, []),
    )
    for name, globs in _PARTS.items()
]
