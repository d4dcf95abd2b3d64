load("//bazel:cc.bzl", "allfold_cc_binary")
load("//bindings:swig.bzl", "swig_wrapper")

exports_files(["torch_python.sh"])

swig_wrapper(
    name = "swig",
    outs = ["allfold_wrap.c"],
    flags = [
        "-python",
        "-noproxy",
        "-module _allfold",
    ],
)

allfold_cc_binary(
    name = "extension.so",
    srcs = [
        "allfold_wrap.c",
        "arenas.c",
        "arenas.h",
        "convert.c",
        "convert.h",
        "runtime.c",
        "runtime.h",
    ],
    copts = ["-DPy_LIMITED_API=0x030A0000"],
    linkopts = ["-Wl,--as-needed"],
    linkshared = True,
    deps = [
        "//capi:allfold",
        "@allfold_tools//:dlpack",
        "@allfold_tools//:python_headers",
    ],
)

filegroup(
    name = "sources",
    srcs = glob(["allfold/*"]),
)

# The package as it is installed. Put its folder, site, on PYTHONPATH.
genrule(
    name = "package",
    srcs = [
        ":extension.so",
        ":sources",
        "//capi:liballfold.so.1",
    ],
    outs = ["site/" + file for file in glob(["allfold/*"])] + [
        "site/allfold/_allfold.abi3.so",
        "site/allfold/liballfold.so.1",
    ],
    cmd = """
        cp $(locations :sources) $(location //capi:liballfold.so.1) $(RULEDIR)/site/allfold
        install $(location :extension.so) $(location site/allfold/_allfold.abi3.so)
        $(location @allfold_tools//:patchelf) --set-rpath '$$ORIGIN' $(location site/allfold/_allfold.abi3.so)
    """,
    tools = ["@allfold_tools//:patchelf"],
    visibility = ["//visibility:public"],
)
