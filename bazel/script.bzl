"""Tests and programs that are a Bash or Python script, or any other executable file."""

load(":testing.bzl", "declare_test")

_INTERPRETERS = {"py": "python3", "sh": "bash"}

def _script_impl(ctx):
    source = ctx.file.src
    launcher = ctx.actions.declare_file(ctx.label.name + ".launcher")
    ctx.actions.expand_template(
        template = ctx.file._template,
        output = launcher,
        substitutions = {
            "@INTERPRETER@": _INTERPRETERS.get(source.extension, "env"),
            "@PROGRAMS@": ctx.files._programs[0].short_path.rpartition("/")[0],
            "@SCRIPT@": source.short_path,
        },
        is_executable = True,
    )
    runfiles = ctx.runfiles([source] + ctx.files.data + ctx.files._programs).merge_all(
        [target[DefaultInfo].default_runfiles for target in ctx.attr.data + [ctx.attr.src]],
    )
    return [
        DefaultInfo(executable = launcher, runfiles = runfiles),
        RunEnvironmentInfo(
            environment = {key: ctx.expand_location(value, ctx.attr.data) for key, value in ctx.attr.env.items()},
            inherited_environment = getattr(ctx.attr, "env_inherit", []),
        ),
    ]

_ATTRS = {
    "data": attr.label_list(allow_files = True, doc = "What the script needs at run time."),
    "env": attr.string_dict(doc = "Environment variables. Values may use $(rootpath)."),
    "src": attr.label(allow_single_file = True, mandatory = True),
    "_programs": attr.label(default = "@allfold_tools//:programs"),
    "_template": attr.label(default = ":script_launcher.sh", allow_single_file = True),
}

script_binary = rule(
    implementation = _script_impl,
    doc = "Runs `src` in its runfiles with the pinned programs on PATH.",
    attrs = _ATTRS,
    executable = True,
)

_script_test = rule(
    implementation = _script_impl,
    attrs = _ATTRS | {"env_inherit": attr.string_list(doc = "Variables to take from the caller.")},
    test = True,
)

def script_test(name, **kwargs):
    """A script_binary that is a test. Exit status 77 means that it was skipped."""
    declare_test(_script_test, name, **kwargs)
