"""Tests and programs that import the Python binding."""

load("//bazel:script.bzl", "script_binary", "script_test")

_TORCH_ENV = {
    # Loading all of PyTorch's kernels, as ranks that are threads would need, takes too long.
    "CUDA_MODULE_LOADING": "LAZY",
    # Otherwise torch.compile builds and loads a probe for each vector instruction set.
    "TORCHINDUCTOR_VEC_ISA_OK": "1",
}

def _attributes(src, torch, args, data, env):
    return {
        "args": (["$(rootpath %s)" % src] if torch else []) + args,
        "data": data + [src, Label(":package"), Label("//bindings/python/tests:support.py")],
        "env": {"PYTHONPATH": "bindings/python/site:bindings/python/tests"} | (_TORCH_ENV if torch else {}) | env,
        "src": Label(":torch_python.sh") if torch else src,
    }

def allfold_py_test(name, src = None, torch = False, args = [], data = [], env = {}, size = "small", **kwargs):
    """A script_test of NAME.py. With `torch`, it runs in the environment that has PyTorch."""
    script_test(name = name, size = size, **(_attributes(src or name + ".py", torch, args, data, env) | kwargs))

def allfold_py_binary(name, src = None, torch = False, args = [], data = [], env = {}, **kwargs):
    """The same for a script_binary."""
    script_binary(name = name, **(_attributes(src or name + ".py", torch, args, data, env) | kwargs))
