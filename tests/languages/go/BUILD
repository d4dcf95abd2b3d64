load("//bindings/go:defs.bzl", "go_binary")

exports_files(["rank.go"])

go_binary(
    name = "rank",
    srcs = [
        "go.mod",
        "rank.go",
    ],
    visibility = ["//tests/languages:__subpackages__"],
)
