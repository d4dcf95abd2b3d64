load("//bazel:script.bzl", "script_binary", "script_test")

# The crate, as Cargo needs it.
filegroup(
    name = "allfold",
    srcs = glob(["src/*.rs"]) + [
        "Cargo.toml",
        "build.rs",
    ],
    visibility = ["//:__subpackages__"],
)

[
    rule(
        name = name,
        src = "generate.py",
        data = [
            "src/sys.rs",
            "//tests/abi:mirror.rs",
        ],
    )
    for name, rule in [
        ("generate", script_binary),
        ("staleness_test", script_test),
    ]
]

script_test(
    name = "crate_test",
    src = "crate_test.py",
    data = glob(["tests/api/*.rs"]) + [
        ":allfold",
        "//packaging:liballfold.a",
    ],
)
