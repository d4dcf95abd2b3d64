load("//bazel:cc.bzl", "allfold_cc_binary", "allfold_cc_library")

package(default_visibility = ["//visibility:public"])

exports_files(["allfold.h"])

# The header and the shared library: what a program depends on.
allfold_cc_library(
    name = "allfold",
    srcs = [":liballfold.so.1"],
    deps = [":header"],
)

allfold_cc_library(
    name = "header",
    hdrs = ["allfold.h"],
    includes = ["."],
)

# The same code linked into the program, where a sanitizer can see it.
allfold_cc_library(
    name = "static",
    srcs = [
        "boundary.cc",
        "boundary.h",
        "collectives.cc",
        "comm.cc",
        "comm.h",
        "config.cc",
        "device.cc",
    ],
    # allfold.map chooses what is exported, so the header needs no attributes.
    copts = ["-fvisibility=default"],
    deps = [
        ":header",
        "//core:arguments",
        "//core:base",
        "//core:communicator",
        "//core:options",
        "//core:report",
        "//core:routing",
        "//core/device",
    ],
    alwayslink = True,
)

allfold_cc_binary(
    name = "liballfold.so.1",
    additional_linker_inputs = ["allfold.map"],
    linkopts = [
        "-Wl,-soname,liballfold.so.1",
        "-Wl,--version-script=$(location allfold.map)",
        "-Wl,-z,defs",
        # Threads and CUDA's exit handlers may outlive a dlclose.
        "-Wl,-z,nodelete",
    ],
    linkshared = True,
    deps = [
        ":static",
        "//bazel:static_cxx_runtime",
    ],
)
