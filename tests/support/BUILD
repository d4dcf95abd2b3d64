load("//bazel:cc.bzl", "allfold_cc_library")

package(default_testonly = True)

allfold_cc_library(
    name = "reference",
    srcs = ["reference.cc"],
    hdrs = ["reference.h"],
    visibility = ["//visibility:public"],
)
