load("//bazel:cc.bzl", "allfold_cc_binary")
load("//bindings/python:testing.bzl", "allfold_py_binary")

allfold_cc_binary(
    name = "c_loop.so",
    srcs = ["c_loop.c"],
    linkshared = True,
    deps = ["//capi:allfold"],
)

allfold_py_binary(
    name = "python_overhead",
    args = ["$(rootpath :c_loop.so)"],
    data = [":c_loop.so"],
    tags = ["gpu-tool"],
    torch = True,
)

allfold_py_binary(
    name = "torch_distributed",
    torch = True,
)
