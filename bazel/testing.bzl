"""What the tags `gpu` and `sanitize` mean for a test."""

# Ranks that share a GPU need a hardware queue each, and must not load a kernel while a peer's
# kernel waits for them. NCCL's tests stay on the loopback interface.
GPU_ENVIRONMENT = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    "CUDA_MODULE_LOADING": "EAGER",
    "NCCL_IB_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
}

SANITIZER_FLAG = str(Label(":sanitizer"))

_sanitize = transition(
    implementation = lambda _settings, attr: {SANITIZER_FLAG: attr.sanitizer},
    inputs = [],
    outputs = [SANITIZER_FLAG],
)

def _sanitized_test_impl(ctx):
    test = ctx.attr.test[0]
    launcher = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.expand_template(
        template = ctx.file._template,
        output = launcher,
        substitutions = {"@TEST@": test[DefaultInfo].files_to_run.executable.short_path},
        is_executable = True,
    )
    return [
        DefaultInfo(executable = launcher, runfiles = test[DefaultInfo].default_runfiles),
        RunEnvironmentInfo(test[RunEnvironmentInfo].environment),
    ]

_sanitized_test = rule(
    implementation = _sanitized_test_impl,
    attrs = {
        "data": attr.label_list(allow_files = True, cfg = _sanitize, doc = "For $(rootpath) in args."),
        "sanitizer": attr.string(values = ["asan", "tsan"]),
        "test": attr.label(cfg = _sanitize),
        "_template": attr.label(default = ":sanitizer_launcher.sh", allow_single_file = True),
    },
    test = True,
)

def declare_test(test_rule, name, tags = [], env = {}, **kwargs):
    """Declares a test and, if it is tagged `sanitize`, NAME_asan and NAME_tsan.

    The variants are `manual`, so that a wildcard builds everything once; ./dev test names them.

    Args:
      test_rule: The rule to instantiate.
      name: The test's name.
      tags: Its tags.
      env: Its environment, which is added to GPU_ENVIRONMENT if it is tagged `gpu`.
      **kwargs: The rule's other attributes.
    """
    test_rule(name = name, tags = tags, env = GPU_ENVIRONMENT | env if "gpu" in tags else env, **kwargs)
    if "sanitize" not in tags:
        return
    for sanitizer in ["asan", "tsan"]:
        _sanitized_test(
            name = "%s_%s" % (name, sanitizer),
            test = name,
            sanitizer = sanitizer,
            tags = [tag for tag in tags if tag not in ["gpu", "manual", "sanitize"]] + ["manual", sanitizer],
            **{key: kwargs[key] for key in ["args", "data", "shard_count"] if key in kwargs}
        )
