load("//bazel:cc.bzl", "UNOPTIMISED", "allfold_cc_binary", "allfold_cc_library")
load("//bazel:script.bzl", "script_test")

package(default_visibility = [":__subpackages__"])

allfold_cc_library(
    name = "library",
    hdrs = ["library.h"],
    linkopts = ["-ldl"],
)

allfold_cc_library(
    name = "common",
    srcs = [
        "case.cc",
        "flags.cc",
    ],
    hdrs = [
        "case.h",
        "flags.h",
        "values.h",
    ],
    # CLI11 takes far longer to optimise than it ever runs.
    copts = UNOPTIMISED,
    one_unit = True,
    deps = [
        ":library",
        "//capi:allfold",
        "//cli:pure",
        "//client:api",
        "@allfold_tools//:cli11",
    ],
)

allfold_cc_library(
    name = "suite",
    srcs = [
        "suite.cc",
        "table.cc",
    ],
    hdrs = ["suite.h"],
    one_unit = True,
    deps = [
        ":common",
        "@allfold_tools//:benchmark",
    ],
)

allfold_cc_binary(
    name = "suite_probe",
    testonly = True,
    srcs = ["suite_probe.cc"],
    deps = [":suite"],
)

script_test(
    name = "bench_test",
    size = "medium",
    src = "bench_test.py",
    data = glob(["*.py"]) + [
        ":suite_probe",
        "//bench/cpu:cpu_bench",
        "//bench/gpu:gpu_bench",
    ],
    env = {"PYTHONPATH": "."},
)
