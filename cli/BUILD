load("//bazel:cc.bzl", "UNOPTIMISED", "allfold_cc_binary", "allfold_cc_library", "allfold_cc_test")
load("//bazel:script.bzl", "script_test")
load("//bazel:settings.bzl", "if_cuda")

allfold_cc_binary(
    name = "allfold",
    srcs = [
        "doctor.cc",
        "main.cc",
        "nccl.cc",
        "run.cc",
        "tune.cc",
    ],
    data = if_cuda(["//integrations/nccl:liballfold_nccl.so"]),
    # Installed, the library is in ../lib or beside the program.
    linkopts = ["-Wl,-rpath,$$ORIGIN/../lib:$$ORIGIN"],
    one_unit = True,
    visibility = ["//visibility:public"],
    deps = [
        ":measure",
        ":pure",
        ":text",
        "//bazel:static_cxx_runtime",
        "//capi:allfold",
        "//core/base:standard_descriptors",
    ],
)

allfold_cc_library(
    name = "pure",
    srcs = [
        "names.cc",
        "operation.cc",
        "pattern.cc",
        "switch_points.cc",
    ],
    hdrs = [
        "names.h",
        "operation.h",
        "pattern.h",
        "switch_points.h",
    ],
    one_unit = True,
    visibility = ["//bench:__pkg__"],
    deps = [
        "//capi:header",
        "//client:reference",
        "//core/base:parse",
    ],
)

allfold_cc_library(
    name = "measure",
    srcs = [
        "launch.cc",
        "meter.cc",
        "process_group.cc",
        "rank.cc",
    ],
    hdrs = [
        "launch.h",
        "meter.h",
        "options.h",
        "process_group.h",
        "rank.h",
    ],
    one_unit = True,
    deps = [
        ":pure",
        "//client:api",
        "//core/bootstrap:launcher",
    ],
)

# CLI11 and nlohmann/json take far longer to optimise than they ever run.
allfold_cc_library(
    name = "text",
    srcs = [
        "options.cc",
        "perf.cc",
    ],
    copts = UNOPTIMISED,
    one_unit = True,
    deps = [
        ":measure",
        ":pure",
        "@allfold_tools//:cli11",
        "@allfold_tools//:json",
    ],
)

allfold_cc_test(
    name = "pure_test",
    size = "small",
    srcs = ["pure_test.cc"],
    deps = [
        ":pure",
        "@allfold_tools//:gtest_main",
    ],
)

allfold_cc_binary(
    name = "libfaulty.so",
    testonly = True,
    srcs = ["faulty_all_reduce.c"],
    linkopts = ["-ldl"],
    linkshared = True,
    deps = ["//capi:header"],
)

allfold_cc_binary(
    name = "libidle.so",
    testonly = True,
    srcs = ["idle_collectives.c"],
    linkshared = True,
)

# In a folder of its own, which is on no program's search path.
allfold_cc_binary(
    name = "old_driver/libcuda.so.1",
    testonly = True,
    srcs = ["old_driver.c"],
    linkshared = True,
)

script_test(
    name = "measure_test",
    size = "medium",
    src = "measure_test.py",
    data = [
        ":allfold",
        ":libfaulty.so",
        ":libidle.so",
        ":old_driver/libcuda.so.1",
    ],
    env = {
        "CLI": "$(rootpath :allfold)",
        "FAULTY_LIBRARY": "$(rootpath :libfaulty.so)",
        "IDLE_LIBRARY": "$(rootpath :libidle.so)",
        "OLD_DRIVER": "$(rootpath :old_driver/libcuda.so.1)",
    },
)

script_test(
    name = "run_test",
    size = "medium",
    src = "run_test.py",
    data = [":allfold"],
    env = {"CLI": "$(rootpath :allfold)"},
)

script_test(
    name = "gpu_test",
    size = "medium",
    src = "gpu_test.sh",
    args = ["$(rootpath :allfold)"],
    data = [":allfold"],
    tags = ["gpu"],
)
