load("//bindings/go:defs.bzl", "go_binary")

go_binary(
    name = "rank",
    srcs = [
        "go.mod",
        "rank.go",
    ],
    visibility = ["//tests/languages:__subpackages__"],
)
