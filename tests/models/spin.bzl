"""Tests that check a Promela model with Spin."""

load("//bazel:script.bzl", "script_test")

def spin_test(name, model, bugs, verify = [], deep = []):
    """Declares NAME, which is quick, and NAME_deep, which is `manual`.

    A set of parameters is a string of preprocessor definitions, such as "RANKS=3 CRASHES". The
    properties are the model's assertions and the absence of invalid end states.

    Args:
      name: The quick test's name.
      model: The .pml file.
      bugs: For each macro that puts a known bug into the model, parameters with which the search
        must find it. They are also verified without the bug, so that it is what the search found.
      verify: Further sets of parameters with which a complete search must find no error.
      deep: Sets to verify that take too long for every run.
    """
    quick = {parameters: None for parameters in verify + bugs.values()}.keys()
    _test(name, model, quick, bugs, 1000000, size = "medium")
    if deep:
        _test(name + "_deep", model, deep, {}, 10000000, size = "enormous", tags = ["manual"])

def _test(name, model, verify, bugs, depth, **kwargs):
    script_test(
        name = name,
        src = Label(":spin_test.py"),
        data = [model],
        env = {
            "SPIN_BUGS": json.encode(["%s %s" % bug for bug in bugs.items()]),
            "SPIN_DEPTH": str(depth),
            "SPIN_MODEL": "$(rootpath %s)" % model,
            "SPIN_VERIFY": json.encode(verify),
        },
        **kwargs
    )
