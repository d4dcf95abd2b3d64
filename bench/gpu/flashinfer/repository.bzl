"""@allfold_flashinfer: the headers of an unpacked FlashInfer wheel, for the benchmarks alone."""

_BUILD = """
cc_library(
    name = "headers",
    hdrs = glob(["include/flashinfer/*.*", "include/flashinfer/comm/*.*"], allow_empty = True),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
"""

def _flashinfer_repository_impl(ctx):
    include = ctx.os.environ.get("FLASHINFER_INCLUDE")
    if include:
        ctx.symlink(include, "include")
    ctx.file("BUILD", _BUILD)

flashinfer_repository = repository_rule(
    implementation = _flashinfer_repository_impl,
    doc = "Takes the wheel's include folder from FLASHINFER_INCLUDE, and is empty without it.",
    environ = ["FLASHINFER_INCLUDE"],
    local = True,
)
