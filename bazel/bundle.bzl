"""Tells tools/gpu_bundle.py how to run a target without Bazel."""

load(":testing.bzl", "GPU_ENVIRONMENT")

def _bundle_impl(target, ctx):
    info = target[DefaultInfo]
    attr = ctx.rule.attr
    executable = info.files_to_run.executable
    if not executable:
        fail("%s is tagged gpu or gpu-tool, but is not a test or a program." % target.label)

    files = depset([executable], transitive = [info.default_runfiles.files])
    data = getattr(attr, "data", [])
    args = [word for arg in attr.args for word in ctx.tokenize(ctx.expand_location(arg, data))]
    env = target[RunEnvironmentInfo].environment if RunEnvironmentInfo in target else {}
    manifest = ctx.actions.declare_file(target.label.name + ".bundle.json")
    ctx.actions.write(manifest, json.encode({
        "command": ["./" + executable.short_path] + args,
        "env": GPU_ENVIRONMENT | env,
        "files": {file.short_path: file.path for file in files.to_list()},
        "tags": attr.tags,
    }))
    return [OutputGroupInfo(bundle = depset([manifest], transitive = [files]))]

bundle = aspect(
    implementation = _bundle_impl,
    doc = "Writes NAME.bundle.json, and puts it and the runfiles in the output group `bundle`.",
)
