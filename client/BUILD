load("//bazel:cc.bzl", "WITHOUT_TSAN", "allfold_cc_library")

package(default_visibility = [
    "//bench:__subpackages__",
    "//capi:__pkg__",
    "//cli:__pkg__",
    "//tests:__subpackages__",
])

allfold_cc_library(
    name = "api",
    hdrs = ["api.h"],
    deps = ["//capi:header"],
)

allfold_cc_library(
    name = "reference",
    srcs = ["reference.cc"],
    hdrs = ["reference.h"],
    copts = WITHOUT_TSAN,
)
