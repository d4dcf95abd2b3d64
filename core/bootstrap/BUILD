load("//bazel:cc.bzl", "UNOPTIMISED", "allfold_cc_library", "allfold_cc_test")

package(default_visibility = ["//core:above_bootstrap"])

allfold_cc_library(
    name = "channel",
    hdrs = [
        "channel.h",
        "descriptor.h",
        "majority.h",
    ],
    deps = ["//core/base"],
)

# Who a rank is and where it joins, by an ID or by a launcher's variables.
allfold_cc_library(
    name = "launcher",
    srcs = [
        "ancestry.cc",
        "crypto.cc",
        "endpoint.cc",
        "launcher.cc",
        "unique_id.cc",
    ],
    hdrs = [
        "ancestry.h",
        "crypto.h",
        "endpoint.h",
        "join.h",
        "launcher.h",
        "unique_id.h",
    ],
    one_unit = True,
    visibility = [
        "//cli:__pkg__",
        "//core:above_bootstrap",
    ],
    deps = [
        ":channel",
        "//core/base",
    ],
)

allfold_cc_library(
    name = "bootstrap",
    srcs = [
        "directory.cc",
        "handshake.cc",
        "join.cc",
        "letters.cc",
        "link.cc",
        "membership.cc",
        "mesh.cc",
        "message.cc",
        "news.cc",
        "rendezvous.cc",
        "resolver.cc",
        "roll_call.cc",
        "roster.cc",
        "share.cc",
        "socket.cc",
        "star.cc",
        "star_channel.cc",
        "survey.cc",
        "tally.cc",
    ],
    hdrs = [
        "directory.h",
        "handshake.h",
        "letters.h",
        "link.h",
        "membership.h",
        "mesh.h",
        "message.h",
        "news.h",
        "rendezvous.h",
        "resolver.h",
        "roll_call.h",
        "roster.h",
        "share.h",
        "socket.h",
        "star.h",
        "star_channel.h",
        "survey.h",
        "tally.h",
        "waiting.h",
    ],
    one_unit = True,
    deps = [
        ":channel",
        ":launcher",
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
        "handshake_test.cc",
        "join_test.cc",
        "launcher_test.cc",
        "news_test.cc",
        "played_ranks.h",
        "relay_test.cc",
        "roll_call_test.cc",
    ],
    copts = UNOPTIMISED,
    one_unit = True,
    tags = ["sanitize"],
    deps = [
        ":bootstrap",
        ":channel",
        ":test_ranks",
        "//core/base",
        "@allfold_tools//:gtest_main",
    ],
)
