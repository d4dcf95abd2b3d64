"""C and C++ rules with allfold's flags, which apply whichever repository is the root."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load(":testing.bzl", "declare_test")

# Shared with the host half of CUDA files. Contracting a * b + c would change a result's bits.
# A switch has no default, so that the compiler finds each place that lacks a new enumerator.
HOST_COPTS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror=switch"]

# For code that takes longer to optimise than it ever runs.
UNOPTIMISED = ["-O0", "-U_FORTIFY_SOURCE"]

_ASAN = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_TSAN = ["-fsanitize=thread"]

_COPTS = HOST_COPTS + select({
    Label(":asan"): _ASAN + ["-O1", "-g1", "-UNDEBUG", "-U_FORTIFY_SOURCE", "-Wno-maybe-uninitialized"],
    Label(":tsan"): _TSAN + ["-O1", "-g1", "-UNDEBUG", "-U_FORTIFY_SOURCE", "-Wno-tsan"],
    Label(":debug"): [],
    "//conditions:default": ["-O2"],
})

_LINKOPTS = ["-pthread"] + select({
    Label(":asan"): _ASAN,
    Label(":tsan"): _TSAN,
    "//conditions:default": [],
})

# These folders have no loop over elements, and optimising doubles the time to instrument them.
_COLD_FOLDERS = ("capi", "core", "tests/multirank")
_COLD_COPTS = select({Label(":asan"): ["-O0"], "//conditions:default": []})

def _with_flags(kwargs, links):
    copts = _COPTS + _COLD_COPTS if native.package_name().startswith(_COLD_FOLDERS) else _COPTS

    # Hidden visibility rules out Bazel's habit of making a shared object of each library.
    return {"linkstatic": True} | kwargs | {
        "copts": copts + kwargs.get("copts", []),
        "cxxopts": ["-std=c++20", "-fvisibility-inlines-hidden"] + kwargs.get("cxxopts", []),
        "linkopts": (_LINKOPTS if links else []) + kwargs.get("linkopts", []),
    }

def allfold_cc_library(name, **kwargs):
    """A cc_library."""
    cc_library(name = name, **_with_flags(kwargs, links = False))

def allfold_cc_binary(name, **kwargs):
    """A cc_binary: a program or, with linkshared, a shared library."""
    cc_binary(name = name, **_with_flags(kwargs, links = True))

def allfold_cc_test(name, **kwargs):
    """A cc_test that honours the tags of testing.bzl."""
    declare_test(cc_test, name, **_with_flags(kwargs, links = True))
