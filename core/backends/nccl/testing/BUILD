load("//bazel:cc.bzl", "allfold_cc_binary")

package(
    default_testonly = True,
    default_visibility = ["//core/backends/nccl:__pkg__"],
)

exports_files([
    "fake_cuda.cc",
    "fake_cuda.h",
])

allfold_cc_binary(
    name = "libfake_nccl.so",
    srcs = ["fake_nccl.cc"],
    linkopts = ["-Wl,-soname,libnccl.so.2"],
    linkshared = True,
    deps = [
        "//core/backends/nccl:library",
        "//kernels:types",
    ],
)

allfold_cc_binary(
    name = "libold_nccl.so",
    srcs = ["version_only.cc"],
    linkshared = True,
    local_defines = ["FAKE_VERSION=21805"],
)

allfold_cc_binary(
    name = "libpartial_nccl.so",
    srcs = ["version_only.cc"],
    linkshared = True,
    local_defines = ["FAKE_VERSION=21900"],
)
