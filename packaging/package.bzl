"""Runs one of this folder's pack_*.py scripts."""

def _package_folder_impl(ctx):
    folder = ctx.actions.declare_directory(ctx.label.name)
    files = ctx.files.srcs + [ctx.file._header]
    ctx.actions.run_shell(
        command = 'PATH="$PWD/%s:$PATH" python3 "$@"' % ctx.files._programs[0].dirname,
        arguments = [file.path for file in [ctx.file.script, folder] + files],
        inputs = files + [ctx.file.script, ctx.file._contents] + ctx.files._programs,
        outputs = [folder],
        mnemonic = "Pack",
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([folder]), runfiles = ctx.runfiles([folder]))]

package_folder = rule(
    implementation = _package_folder_impl,
    doc = "A folder, because a package's name holds a version and a platform that the script finds.",
    attrs = {
        "script": attr.label(allow_single_file = [".py"]),
        "srcs": attr.label_list(allow_files = True),
        "_contents": attr.label(default = ":contents.py", allow_single_file = True),
        "_header": attr.label(default = "//capi:allfold.h", allow_single_file = True),
        "_programs": attr.label(default = "@allfold_tools//:programs"),
    },
)
