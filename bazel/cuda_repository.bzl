"""@allfold_cuda: the machine's CUDA toolkit."""

def _find_root(ctx):
    if ctx.os.environ.get("CUDA_PATH"):
        return ctx.path(ctx.os.environ["CUDA_PATH"])
    nvcc = ctx.which("nvcc")
    return nvcc.dirname.dirname if nvcc else ctx.path("/usr/local/cuda")

def _find_file(ctx, root, name, folders):
    for folder in folders:
        path = ctx.path("%s/%s/%s" % (root, folder, name))
        if path.exists:
            return path
    fail("The CUDA toolkit at %s has no %s." % (root, name))

def _cuda_repository_impl(ctx):
    root = _find_root(ctx)
    nvcc = root.get_child("bin").get_child("nvcc")
    if not nvcc.exists:
        fail("There is no %s. Pass --repo_env=CUDA_PATH=<root of the CUDA toolkit>." % nvcc)

    # The layouts of NVIDIA's installers, conda-forge and Debian.
    cpu = "aarch64" if ctx.os.arch == "aarch64" else "x86_64"
    target = "targets/%s-linux" % ("sbsa" if cpu == "aarch64" else cpu)
    header = _find_file(ctx, root, "cuda_runtime.h", [target + "/include", "include"])
    libraries = [target + "/lib", "lib64", "lib", "lib/%s-linux-gnu" % cpu]
    ctx.symlink(header.dirname, "include")
    ctx.symlink(_find_file(ctx, root, "libcudart_static.a", libraries), "libcudart_static.a")

    # With the version in the wrapper, upgrading the toolkit in place recompiles the kernels.
    version = ctx.execute([nvcc, "--version"]).stdout.strip().split("\n")[-1]
    ctx.file("nvcc", '#!/bin/sh\n# %s\nexec "%s" "$@"\n' % (version, nvcc))
    ctx.symlink(ctx.attr._build_file, "BUILD")

cuda_repository = repository_rule(
    implementation = _cuda_repository_impl,
    doc = "Finds the toolkit by CUDA_PATH, else by nvcc on PATH, else at /usr/local/cuda.",
    attrs = {"_build_file": attr.label(default = "//third_party:cuda.BUILD")},
    environ = ["CUDA_PATH"],
    local = True,
)
