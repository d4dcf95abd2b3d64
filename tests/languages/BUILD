load("//bazel:cc.bzl", "allfold_cc_binary")
load("//bindings/python:testing.bzl", "allfold_py_test")

exports_files([
    "rank.c",
    "rank.py",
    "ranks.py",
])

allfold_cc_binary(
    name = "c_rank",
    srcs = ["rank.c"],
    deps = ["//:allfold"],
)

[
    allfold_py_test(
        name = "languages_%s_test" % device,
        size = "medium",
        src = "languages_test.py",
        data = [
            "rank.py",
            "ranks.py",
            ":c_rank",
            "//bindings/java:allfold",
            "//cli:allfold",
            "//tests/languages/go:rank",
            "//tests/languages/java:classes",
        ],
        env = {"DEVICE": device},
        tags = ["gpu"] if device == "cuda" else [],
    )
    for device in [
        "cpu",
        "cuda",
    ]
]
