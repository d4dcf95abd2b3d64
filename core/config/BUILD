load("//bazel:cc.bzl", "UNOPTIMISED", "allfold_cc_library", "allfold_cc_test")

package(default_visibility = ["//core:above_config"])

allfold_cc_library(
    name = "config",
    srcs = ["options.cc"],
    hdrs = [
        "options.h",
        "settings.h",
    ],
    deps = [
        "//core/base",
        "//core/base:parse",
        "//core/call",
    ],
)

allfold_cc_library(
    name = "agreement",
    srcs = ["agreement.cc"],
    hdrs = ["agreement.h"],
    deps = [
        ":config",
        "//core/bootstrap:channel",
    ],
)

allfold_cc_test(
    name = "options_test",
    size = "small",
    srcs = ["options_test.cc"],
    copts = UNOPTIMISED,
    deps = [
        ":config",
        "//core/base:test_errors",
        "@allfold_tools//:gtest_main",
    ],
)

allfold_cc_test(
    name = "agreement_test",
    size = "small",
    srcs = ["agreement_test.cc"],
    copts = UNOPTIMISED,
    deps = [
        ":agreement",
        ":config",
        "//core/base",
        "//core/bootstrap:test_ranks",
        "@allfold_tools//:gtest_main",
    ],
)
