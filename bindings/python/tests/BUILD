load("//bindings/python:testing.bzl", "allfold_py_binary", "allfold_py_test")

exports_files(["support.py"])

allfold_py_test(name = "arrays_test")

allfold_py_test(name = "collectives_test")

allfold_py_test(name = "communicator_test")

allfold_py_test(
    name = "coverage_test",
    data = ["//capi:allfold.h"],
)

allfold_py_test(name = "matching_test")

allfold_py_test(name = "messages_test")

allfold_py_test(name = "process_test")

allfold_py_test(name = "symmetric_test")

allfold_py_test(
    name = "protocols_test",
    data = ["places.py"],
)

allfold_py_test(
    name = "gpu_test",
    tags = ["gpu"],
)

allfold_py_test(
    name = "frameworks_gpu_test",
    size = "medium",
    env = {"CUDA_MODULE_LOADING": "LAZY"},
    tags = ["gpu"],
)

allfold_py_test(
    name = "torch_test",
    size = "medium",
    data = [
        "modules_test.py",
        "places.py",
        "tensors_test.py",
        "torch_ranks.py",
        "//docs:pytorch.md",
    ],
    torch = True,
)

allfold_py_test(
    name = "torch_gpu_test",
    size = "medium",
    data = ["torch_ranks.py"],
    tags = ["gpu"],
    torch = True,
)

[
    allfold_py_test(
        name = "%s_docs_%s_test" % (
            page.replace("-", "_"),
            device,
        ),
        size = "medium",
        src = "docs_test.py",
        args = [
            "docs/%s.md" % page,
            device,
        ],
        data = ["//docs:%s.md" % page],
        tags = ["gpu"] if device == "gpu" else [],
        torch = page != "python",
    )
    for page in [
        "python",
        "pytorch",
        "torch-distributed",
    ]
    for device in [
        "cpu",
        "gpu",
    ]
]

[
    allfold_py_test(
        name = name,
        size = "medium",
        src = "dist_test.py",
        data = glob(["distributed/*.py"]),
        env = {
            "DIST_TEST_DEVICE": device,
            "DIST_TEST_TIMEOUT": seconds,
            "PYTHONPATH": "bindings/python/site:bindings/python/tests:bindings/python/tests/distributed",
        },
        tags = [] if device == "cpu" else ["gpu"],
        torch = True,
    )
    for name, device, seconds in [
        ("dist_test", "cpu", "60"),
        ("dist_gpu_test", "cuda:0", "25"),
    ]
]

# The same checks by name, with their output as it comes: dist_ranks -- cuda:0 [CHECK...]
allfold_py_binary(
    name = "dist_ranks",
    src = "distributed/ranks.py",
    data = glob(
        ["distributed/*.py"],
        exclude = ["distributed/ranks.py"],
    ),
    env = {"DIST_TEST_TIMEOUT": "25"},
    tags = ["gpu-tool"],
    torch = True,
)
