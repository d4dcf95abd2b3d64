"""Collects the object files that a build of some targets compiles."""

_ObjectsInfo = provider(doc = "A target's object files, and its dependencies'.", fields = ["files"])

_EDGES = ["deps", "srcs"]

def _collect_impl(target, ctx):
    compiles = [action for action in target.actions if action.mnemonic in ["CppCompile", "CudaCompile"]]
    objects = [file for action in compiles for file in action.outputs.to_list() if file.extension == "o"]
    deps = [dep for edge in _EDGES for dep in getattr(ctx.rule.attr, edge, []) if _ObjectsInfo in dep]
    return [_ObjectsInfo(files = depset(objects, transitive = [dep[_ObjectsInfo].files for dep in deps]))]

_collect = aspect(implementation = _collect_impl, attr_aspects = _EDGES)

def _objects_impl(ctx):
    return [DefaultInfo(files = depset(transitive = [dep[_ObjectsInfo].files for dep in ctx.attr.deps]))]

objects = rule(implementation = _objects_impl, attrs = {"deps": attr.label_list(aspects = [_collect])})
