load("//bazel:script.bzl", "script_test")
load("//bindings/go:defs.bzl", "go_binary")

go_binary(
    name = "scheduler",
    srcs = glob(["*.go"]) + ["go.mod"],
)

script_test(
    name = "scheduler_test",
    src = "scheduler_test.py",
    args = ["$(rootpath :scheduler)"],
    data = [":scheduler"],
)
