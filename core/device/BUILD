load("//bazel:cc.bzl", "UNOPTIMISED", "allfold_cc_binary", "allfold_cc_library", "allfold_cc_test")
load("//bazel:settings.bzl", "if_cuda")

package(default_visibility = ["//core:above_device"])

allfold_cc_library(
    name = "device",
    srcs = [
        "buffer.cc",
        ":sources",
    ],
    hdrs = [
        "buffer.h",
        "capture.h",
        "devices.h",
        "runtime.h",
        "stream.h",
    ],
    one_unit = True,
    deps = [
        ":link",
        ":runtime",
        "//core/config",
    ],
)

allfold_cc_library(
    name = "link",
    srcs = ["link.cc"],
    hdrs = ["link.h"],
    linkopts = ["-ldl"],
    deps = ["//core/base"],
)

allfold_cc_binary(
    name = "libfake_nvml.so",
    testonly = True,
    srcs = ["fake_nvml.cc"],
    linkshared = True,
)

allfold_cc_test(
    name = "link_test",
    size = "small",
    srcs = ["link_test.cc"],
    copts = UNOPTIMISED,
    data = [":libfake_nvml.so"],
    deps = [
        ":link",
        "@allfold_tools//:gtest_main",
    ],
)

filegroup(
    name = "sources",
    srcs = if_cuda(
        [
            "capture.cc",
            "devices.cc",
            "runtime.cc",
            "stream.cc",
        ],
        ["without_cuda.cc"],
    ),
)

alias(
    name = "runtime",
    actual = if_cuda("//bazel:cudart", ":absent"),
)

allfold_cc_library(
    name = "absent",
    hdrs = glob(["absent/*.h"]),
    includes = ["absent"],
)
