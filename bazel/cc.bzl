"""C and C++ rules with allfold's flags, which apply whichever repository is the root."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load(":shared_work.bzl", "joined_sources", "precompiled_header")
load(":testing.bzl", "declare_test")

# Shared with the host half of CUDA files. Contracting a * b + c would change a result's bits.
# A switch has no default, so that the compiler finds each place that lacks a new enumerator.
HOST_COPTS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror=switch"]

# A dependent's toolchain may turn these on. Our targets include the headers of indirect
# dependencies, and some headers are only valid after others.
FEATURES = ["-layering_check", "-parse_headers", "-use_header_modules"]

# For code that takes longer to optimise than it ever runs.
UNOPTIMISED = ["-O0", "-U_FORTIFY_SOURCE"]

# For the scalar reference, which is slow when instrumented and shares nothing between threads.
WITHOUT_TSAN = ["-fno-sanitize=thread"]

_ASAN = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_TSAN = ["-fsanitize=thread"]

_COPTS = HOST_COPTS + select({
    Label(":asan"): _ASAN + ["-O1", "-g1", "-UNDEBUG", "-U_FORTIFY_SOURCE", "-Wno-maybe-uninitialized"],
    Label(":tsan"): _TSAN + ["-O1", "-g1", "-UNDEBUG", "-U_FORTIFY_SOURCE", "-Wno-array-bounds", "-Wno-stringop-overflow", "-Wno-tsan"],
    Label(":debug"): [],
    "//conditions:default": ["-O2"],
})

# Before glibc 2.34 these are not in libc.
_LINKOPTS = ["-pthread", "-ldl"] + select({
    Label(":asan"): _ASAN,
    Label(":tsan"): _TSAN,
    "//conditions:default": [],
})

# These folders have no loop over elements, and optimising doubles the time to instrument them.
_COLD_FOLDERS = ("capi", "core", "tests/multirank")
_COLD_COPTS = select({
    Label(":asan"): ["-O0", "--param=asan-instrumentation-with-call-threshold=0"],
    "//conditions:default": [],
})

# UBSan's checks of every pointer add half to the time to compile, so a test's own code goes without.
_TEST_COPTS = select({
    Label(":asan"): ["-fno-sanitize=alignment,null,object-size,pointer-overflow,vptr"],
    "//conditions:default": [],
})

_CXXOPTS = ["-std=c++20", "-fvisibility-inlines-hidden"]
_GTEST = ["@allfold_tools//:gtest", "@allfold_tools//:gtest_main"]

# buildifier: disable=unnamed-macro
def precompiled_headers():
    """Declares the headers that _precompiled chooses from. Each is built only if it is used."""
    for name, copts, hdrs, deps in [
        ("standard_pch", _COLD_COPTS, [], []),
        ("gtest_pch", UNOPTIMISED + _TEST_COPTS, ["test_headers.h"], _GTEST[:1]),
    ]:
        precompiled_header(
            name = name,
            hdrs = ["standard_headers.h"] + hdrs,
            copts = _COPTS + copts + _CXXOPTS,
            tags = ["manual"],
            deps = deps,
        )

def _by_sanitizer(none, asan, tsan):
    return select({Label(":asan"): asan, Label(":tsan"): tsan, "//conditions:default": none})

def _precompiled(kwargs):
    """Returns the name of the precompiled header that suits the target, if one does."""
    copts, deps = kwargs.get("copts", []), kwargs.get("deps", [])
    if not kwargs.get("srcs") or type(copts) != "list" or type(deps) != "list":
        return None
    if copts == UNOPTIMISED and any([dep in _GTEST for dep in deps]):
        return "gtest_pch"
    return None if any([flag.startswith(("-O", "-m", "-U", "-fno-sanitize")) for flag in copts]) else "standard_pch"

def _attributes(name, kwargs, links, is_test = False):
    package = native.package_name()
    cold = package.startswith(_COLD_FOLDERS)
    added = {
        "copts": ["$(ALLFOLD_COPTS)"] + (_COPTS + _COLD_COPTS if cold else _COPTS),
        "cxxopts": ["$(ALLFOLD_CXXOPTS)"] + _CXXOPTS,
        "deps": [],
        "features": FEATURES,
        "linkopts": _LINKOPTS if links else [],
        "toolchains": [Label(":global_flags")],
    }

    for_tests = is_test or package.startswith("tests/")
    if for_tests:
        added["copts"] += _TEST_COPTS

    # The ordinary build of the product goes without, so that it shows a missing #include.
    header = _precompiled(kwargs)
    if header:
        flags = ["-include", "bazel/%s.h" % header, "-Winvalid-pch"]
        for key, value in [("cxxopts", flags), ("deps", [Label(":" + header)])]:
            added[key] = added[key] + _by_sanitizer(
                none = value if for_tests else [],
                asan = value if cold else [],
                tsan = value,
            )

    if kwargs.pop("one_unit", False):
        unit = name + "_unit"
        joined_sources(name = unit, srcs = kwargs["srcs"], tags = ["manual"], visibility = ["//visibility:private"])
        kwargs["srcs"] = [unit]
        added["deps"] = added["deps"] + [unit]

    # Hidden visibility rules out Bazel's habit of making a shared object of each library.
    return {"linkstatic": True} | kwargs | {key: value + kwargs.get(key, []) for key, value in added.items()}

def allfold_cc_library(name, **kwargs):
    """A cc_library. With one_unit = True, its .cc files are compiled as one."""
    cc_library(name = name, **_attributes(name, kwargs, links = False))

def allfold_cc_binary(name, **kwargs):
    """A cc_binary: a program or, with linkshared, a shared library. It takes one_unit too."""
    cc_binary(name = name, **_attributes(name, kwargs, links = True))

def allfold_cc_test(name, **kwargs):
    """A cc_test that honours the tags of testing.bzl. It takes one_unit too."""
    declare_test(cc_test, name, **_attributes(name, kwargs, links = True, is_test = True))
