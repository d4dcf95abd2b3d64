"""Builds Go programs that use the binding, with the go command and each program's own go.mod."""

_ATTRS = {
    "race": attr.bool(doc = "Whether to build with the race detector."),
    "_programs": attr.label(default = "@allfold_tools//:programs"),
}

def _run_go(ctx, script, inputs, output):
    """Runs a script in which $work is a scratch folder, and `go` shares cache entries."""
    ctx.actions.run_shell(
        inputs = inputs + ctx.files._programs,
        outputs = [output],
        command = """
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
out=$PWD/{output}
export PATH="$PWD/{programs}:$PATH" HOME="$work" GOCACHE="$work/cache" GOPROXY=off GOWORK=off
export GOFLAGS='-trimpath -buildvcs=false -race={race}' CGO_CFLAGS=-O2 GOGC=400
{script}
""".format(
            output = output.path,
            programs = ctx.files._programs[0].dirname,
            race = "true" if ctx.attr.race else "false",
            script = script,
        ),
        mnemonic = "Go",
        use_default_shell_env = True,
    )

def _go_cache_impl(ctx):
    cache = ctx.actions.declare_directory(ctx.label.name)
    _run_go(ctx, 'cd "$work" && GOCACHE=$out go build ' + " ".join(ctx.attr.packages), [], cache)
    return [DefaultInfo(files = depset([cache]), runfiles = ctx.runfiles([cache]))]

go_cache = rule(
    implementation = _go_cache_impl,
    doc = "Compiles packages of the standard library once, so that no go_binary has to.",
    attrs = _ATTRS | {"packages": attr.string_list()},
)

_BUILD = """
cp -rL --no-preserve=mode {cache} "$GOCACHE"
cp -L --no-preserve=mode --parents {sources} "$work"
printf 'Name: allfold\\nDescription: In Bazel\\nVersion: 0\\nLibs: -lallfold\\n' >"$work/allfold.pc"
ln -s "$PWD/{library}" "$work/liballfold.so"
export PKG_CONFIG_PATH="$work" LIBRARY_PATH="$work" CPATH="$PWD/{include}"
cd "$work/{folder}"
go {command} -ldflags='-w -r=$ORIGIN/{run_path}' -o "$out" .
"""

def _go_binary_impl(ctx):
    program = ctx.actions.declare_file(ctx.label.name)
    library, header = ctx.file._library, ctx.file._header
    cache = ctx.file._race_cache if ctx.attr.race else ctx.file._cache
    sources = ctx.files.srcs + ctx.files._binding
    script = _BUILD.format(
        cache = cache.path,
        command = "test -c -vet=off" if ctx.attr.test else "build",
        folder = ctx.files.srcs[0].dirname,
        include = header.dirname,
        library = library.path,
        run_path = "../" * len(ctx.label.package.split("/")) + ctx.attr._library.label.package,
        sources = " ".join([file.path for file in sources]),
    )
    _run_go(ctx, script, sources + [cache, header, library], program)
    return [DefaultInfo(executable = program, runfiles = ctx.runfiles([library]))]

go_binary = rule(
    implementation = _go_binary_impl,
    doc = "A program, or with `test` a package's test binary. It finds the library beside itself.",
    attrs = _ATTRS | {
        "srcs": attr.label_list(allow_files = True, doc = "One package's files, and its go.mod."),
        "test": attr.bool(),
        "_binding": attr.label(default = ":allfold"),
        "_cache": attr.label(default = ":cache", allow_single_file = True),
        "_header": attr.label(default = "//capi:allfold.h", allow_single_file = True),
        "_library": attr.label(default = "//capi:liballfold.so.1", allow_single_file = True),
        "_race_cache": attr.label(default = ":race_cache", allow_single_file = True),
    },
    executable = True,
)
