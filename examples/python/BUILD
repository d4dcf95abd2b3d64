load("//bindings/python:testing.bzl", "allfold_py_test")

filegroup(
    name = "generate",
    srcs = [
        "collectives.py",
        "generate.py",
        "llama.py",
    ],
)

allfold_py_test(
    name = "generate_test",
    size = "large",
    data = [
        ":generate",
        "//cli:allfold",
    ],
    env_inherit = [
        "HF_ENDPOINT",
        "HF_HOME",
        "HF_HUB_DISABLE_XET",
        "HF_HUB_DOWNLOAD_TIMEOUT",
        "HF_HUB_ETAG_TIMEOUT",
        "HF_HUB_OFFLINE",
        "HTTPS_PROXY",
        "SSL_CERT_FILE",
        "https_proxy",
    ],
    torch = True,
)

allfold_py_test(
    name = "generate_machines_test",
    size = "medium",
    data = [
        ":generate",
        "//tests/ucx:helpers",
    ],
    env = {"PYTHONPATH": "bindings/python/site:."},
    env_inherit = [
        "ALLFOLD_UCX_LIBRARY",
        "DEV_UCX_PREFIX",
    ],
    torch = True,
)

allfold_py_test(
    name = "generate_gpu_test",
    size = "medium",
    data = [":generate"],
    tags = ["gpu"],
    torch = True,
)
