"""The repositories that allfold needs. Both describe the local machine and download nothing."""

load(":cuda_repository.bzl", "cuda_repository")
load(":tools_repository.bzl", "tools_repository")

# buildifier: disable=unnamed-macro
def allfold_dependencies():
    """Declares @allfold_cuda and @allfold_tools. Call it from WORKSPACE.

    Bazel sets up a repository only when a target needs it, and @allfold//:allfold needs only
    @allfold_cuda.
    """
    cuda_repository(name = "allfold_cuda")
    tools_repository(name = "allfold_tools")

allfold_extension = module_extension(
    implementation = lambda _: allfold_dependencies(),
    doc = "The Bzlmod form of allfold_dependencies.",
)
