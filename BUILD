exports_files([
    "LICENSE",
    "MODULE.bazel",
    "pyproject.toml",
])

filegroup(
    name = "readme",
    srcs = glob(
        ["*.md"],
        allow_empty = True,
    ),
    visibility = ["//tests/packages:__pkg__"],
)

alias(
    name = "allfold",
    actual = "//capi:allfold",
    visibility = ["//visibility:public"],
)
