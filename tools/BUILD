load("//bazel:script.bzl", "script_test")

script_test(
    name = "tools_test",
    size = "small",
    src = "tools_test.py",
    data = glob(["*.py"]),
    env = {"PYTHONPATH": "."},
)
