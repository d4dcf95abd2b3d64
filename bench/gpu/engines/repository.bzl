"""@allfold_engines: the headers of the engines' unpacked wheels, for the benchmarks alone."""

_BUILD = """
package(default_visibility = ["//visibility:public"])

cc_library(
    name = "flashinfer",
    hdrs = glob(
        ["wheels/flashinfer/data/include/flashinfer/" + name for name in ["*.*", "comm/*.*"]],
        allow_empty = True,
    ),
    includes = ["wheels/flashinfer/data/include"],
)

cc_library(
    name = "sglang",
    hdrs = glob(["wheels/sglang/**", "wheels/tvm_ffi/**"], allow_empty = True),
    includes = [
        "wheels/sglang/kernels/jit/csrc",
        "wheels/sglang/kernels/jit/include",
        "wheels/tvm_ffi/include",
    ],
)
"""

def _engines_repository_impl(ctx):
    headers = ctx.os.environ.get("ENGINE_HEADERS")
    if headers:
        ctx.symlink(headers, "wheels")
    ctx.file("BUILD", _BUILD)

engines_repository = repository_rule(
    implementation = _engines_repository_impl,
    doc = "Takes the folder of the unpacked wheels from ENGINE_HEADERS, and is empty without it.",
    environ = ["ENGINE_HEADERS"],
    local = True,
)
