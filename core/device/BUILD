load("//bazel:cc.bzl", "allfold_cc_library")

package(default_visibility = [
    "//capi:__pkg__",
    "//core:__subpackages__",
    "//tests:__subpackages__",
])

allfold_cc_library(
    name = "device",
    srcs = [
        "buffer.cc",
        "devices.cc",
        "runtime.cc",
        "stream.cc",
    ],
    hdrs = [
        "buffer.h",
        "devices.h",
        "runtime.h",
        "stream.h",
    ],
    deps = [
        "//core:base",
        "@allfold_cuda//:cudart",
    ],
)
