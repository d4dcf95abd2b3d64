workspace(name = "allfold")

load("//bazel:deps.bzl", "allfold_dependencies")
load("//bench/gpu/engines:repository.bzl", "engines_repository")

allfold_dependencies()

engines_repository(name = "allfold_engines")

# allfold and Bazel's own tools load these rule sets. Stand-ins keep the build free of downloads.
[
    local_repository(
        name = name,
        path = "third_party/offline/" + name,
    )
    for name in [
        "bazel_skylib",
        "rules_cc",
        "rules_java",
        "rules_python",
    ]
]
