load("//bazel:cc.bzl", "allfold_cc_binary")

allfold_cc_binary(
    name = "cpu_bench",
    srcs = [
        "main.cc",
        "mpi.cc",
        "mpi.h",
    ],
    copts = ["-O3"],  # Vectorises the bfloat16 sum that MPI is given.
    one_unit = True,
    visibility = ["//bench:__pkg__"],
    deps = ["//bench:suite"],
)
