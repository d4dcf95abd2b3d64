# The layers, from the bottom up. Each is visible only to itself and to those above it.
_LAYERS = [
    "base",
    "call",
    "bootstrap",
    "config",
    "device",
    "routing",
    "backends",
    "comm",
]

[
    package_group(
        name = "above_" + layer,
        packages = ["//core/%s/..." % above for above in _LAYERS[level:]] + ["//capi"],
    )
    for level, layer in enumerate(_LAYERS)
]
