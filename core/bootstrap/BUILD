load("//bazel:cc.bzl", "allfold_cc_library", "allfold_cc_test")

package(default_visibility = ["//core:above_bootstrap"])

allfold_cc_library(
    name = "channel",
    hdrs = [
        "channel.h",
        "descriptor.h",
    ],
    deps = ["//core/base"],
)

allfold_cc_library(
    name = "bootstrap",
    srcs = [
        "ancestry.cc",
        "crypto.cc",
        "endpoint.cc",
        "handshake.cc",
        "join.cc",
        "launcher.cc",
        "link.cc",
        "membership.cc",
        "message.cc",
        "rendezvous.cc",
        "resolver.cc",
        "roll_call.cc",
        "share.cc",
        "socket.cc",
        "star.cc",
        "star_channel.cc",
        "tally.cc",
        "unique_id.cc",
    ],
    hdrs = [
        "ancestry.h",
        "crypto.h",
        "endpoint.h",
        "handshake.h",
        "join.h",
        "launcher.h",
        "link.h",
        "membership.h",
        "message.h",
        "rendezvous.h",
        "resolver.h",
        "roll_call.h",
        "share.h",
        "socket.h",
        "star.h",
        "star_channel.h",
        "tally.h",
        "unique_id.h",
        "waiting.h",
    ],
    visibility = [
        "//cli:__pkg__",  # For launcher.h alone.
        "//core:above_bootstrap",
    ],
    deps = [
        ":channel",
        "//core/base",
    ],
)

allfold_cc_library(
    name = "test_ranks",
    testonly = True,
    srcs = ["test_ranks.cc"],
    hdrs = ["test_ranks.h"],
    deps = [
        ":bootstrap",
        ":channel",
        "//core/base",
    ],
)

allfold_cc_test(
    name = "bootstrap_test",
    size = "medium",
    srcs = [
        "channel_test.cc",
        "expectations.h",
        "formats_test.cc",
        "fuzz.cc",
        "fuzz.h",
        "join_test.cc",
        "launcher_test.cc",
    ],
    # These tests mostly wait, and optimising them takes longer than running them.
    copts = [
        "-O0",
        "-U_FORTIFY_SOURCE",
    ],
    tags = ["sanitize"],
    deps = [
        ":bootstrap",
        ":channel",
        ":test_ranks",
        "//core/base",
        "@allfold_tools//:gtest_main",
    ],
)
