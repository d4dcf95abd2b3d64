load("//bindings/go:defs.bzl", "go_binary")

go_binary(
    name = "overhead",
    srcs = [
        "go.mod",
        "overhead.go",
    ],
)
