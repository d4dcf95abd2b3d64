"""@allfold_tools: the libraries and programs that tests, the command and the bindings need."""

_HEADERS = ["CLI", "benchmark", "dlpack", "gmock", "gtest", "nlohmann"]

# The library behind each target of third_party/tools.BUILD. Our :gtest includes GoogleMock.
_LIBRARIES = {
    "benchmark": "benchmark",
    "googletest": "gtest",
    "gtest": "gmock",
    "gtest_main": "gtest_main",
}

# Each program with the environment it needs in Bazel's sandbox, which has no home folder.
_PROGRAMS = {
    "bazel": "",
    "go": "CC=${CC:-gcc} CXX=${CXX:-g++} CGO_ENABLED=1 GOTOOLCHAIN=local",
    "gofmt": "",
    "jar": "",
    "java": "",
    "javac": "",
    "javadoc": "",
    "jlink": "",
    "patchelf": "",
    "pkg-config": "",
    "python3": "PYTHONDONTWRITEBYTECODE=1 PYTHONNOUSERSITE=1",
    "swig": "",
}

def _find_program(ctx, prefix, name):
    path = ctx.path("%s/bin/%s" % (prefix, name))
    return path if path.exists else ctx.which(name)

def _add_programs(ctx, prefix):
    paths = {name: _find_program(ctx, prefix, name) for name in _PROGRAMS}
    java_home = paths["javac"].realpath.dirname.dirname if paths["javac"] else None
    for name, variables in _PROGRAMS.items():
        if name == "bazel" and java_home:
            variables = 'JAVA_HOME="%s"' % java_home
        if paths[name]:
            body = '%s exec "%s" "$@"' % (variables, paths[name])
        else:
            body = 'echo "%s is not installed; ./dev bazel provides it" >&2; exit 127' % name
        ctx.file("bin/" + name, "#!/bin/sh\n%s\n" % body.strip())

    if java_home:
        ctx.symlink(java_home.get_child("include"), "jdk")
    if paths["python3"]:
        script = "import sysconfig; print(sysconfig.get_path('include'))"
        ctx.symlink(ctx.execute([paths["python3"], "-c", script]).stdout.strip(), "python")

def _add_library(ctx, prefix, target, name):
    for folder in ["lib", "lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"]:
        for extension in ["so", "a"]:
            path = ctx.path("%s/%s/lib%s.%s" % (prefix, folder, name, extension))
            if path.exists:
                # The loader looks for a shared library under its soname, so that is its name here.
                dump = ctx.execute(["objdump", "-p", path]).stdout if extension == "so" else ""
                soname = [line.split(" ")[-1] for line in dump.splitlines() if "SONAME" in line]
                ctx.symlink(path, "lib/%s/%s" % (target, soname[0] if soname else path.basename))
                return

def _tools_repository_impl(ctx):
    prefix = ctx.os.environ.get("ALLFOLD_TOOLS") or ctx.os.environ.get("CONDA_PREFIX") or "/usr"
    _add_programs(ctx, prefix)
    for name in _HEADERS:
        if ctx.path("%s/include/%s" % (prefix, name)).exists:
            ctx.symlink("%s/include/%s" % (prefix, name), "include/" + name)
    for target, name in _LIBRARIES.items():
        _add_library(ctx, prefix, target, name)
    ctx.symlink(ctx.attr._build_file, "BUILD")

tools_repository = repository_rule(
    implementation = _tools_repository_impl,
    doc = "Takes everything from ALLFOLD_TOOLS, else the active conda environment, else /usr.",
    attrs = {"_build_file": attr.label(default = "//third_party:tools.BUILD")},
    environ = ["ALLFOLD_TOOLS", "CONDA_PREFIX"],
    local = True,
)
