"""Runs SWIG on the shared interface."""

def swig_wrapper(name, outs, flags, srcs = [], **kwargs):
    """Generates a binding's low-level layer from allfold.i and this package's typemaps.i.

    Args:
      name: The target's name.
      outs: The files to keep. The first is the C wrapper; SWIG writes the others beside it.
      flags: SWIG's flags, the language first.
      srcs: What typemaps.i includes, from this package.
      **kwargs: Other attributes of the genrule.
    """
    header, interface, swig = Label("//capi:allfold.h"), Label(":allfold.i"), Label("@allfold_tools//:swig")
    native.genrule(
        name = name,
        srcs = ["typemaps.i", header, interface] + srcs,
        outs = outs,
        cmd = " ".join(["$(location %s) -Werror" % swig] + flags + [
            "-I$$(dirname $(location typemaps.i))",
            "-I$$(dirname $(location %s))" % header,
            "-o $(location %s) $(location %s)" % (outs[0], interface),
        ]),
        tools = [swig],
        **kwargs
    )
