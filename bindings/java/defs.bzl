"""Compiles Java with the pinned JDK. Bazel's own Java rules would download their toolchain."""

_JAR = Label("@allfold_tools//:jar")
_JAVAC = Label("@allfold_tools//:javac")

# These runs are too short for the optimising compiler to pay.
_QUICK = "-J-XX:TieredStopAtLevel=1 -J-XX:+UseSerialGC"

def _locations(labels, separator = " "):
    return separator.join(["$(locations %s)" % label for label in labels])

def java_jar(name, srcs = [], deps = [], resources = {}, manifest = [], javacopts = [], **kwargs):
    """Makes NAME.jar, the same bytes in every build.

    Args:
      name: The target's name.
      srcs: Java files, compiled for Java 17.
      deps: The jars that they need.
      resources: Maps a label to its path in the jar. A path that ends with / is a folder.
      manifest: Lines for the manifest.
      javacopts: More flags for javac.
      **kwargs: Other attributes of the genrule.
    """
    steps = ["work=$$(mktemp -d)", "trap 'rm -rf $$work' EXIT", "mkdir $$work/jar"]
    if srcs:
        steps.append(" ".join([
            "$(location %s) %s --release=17 -encoding UTF-8 -proc:none -Werror" % (_JAVAC, _QUICK),
            "-d $$work/jar -cp $$work/jar:" + _locations(deps, ":"),
            _locations(srcs),
        ] + javacopts))
    for label, path in resources.items():
        steps.append("mkdir -p $$work/jar/" + path.rpartition("/")[0])
        steps.append("cp $(locations %s) $$work/jar/%s" % (label, path))
    steps += [
        "printf '%%s\\n' %s >$$work/manifest" % " ".join(["'%s'" % line for line in manifest]),
        "$(location %s) %s -c -f $@ -m $$work/manifest --date=2000-01-01T00:00:00Z -C $$work/jar ." % (_JAR, _QUICK),
    ]
    native.genrule(
        name = name,
        srcs = srcs + deps + resources.keys(),
        outs = [name + ".jar"],
        cmd = "\n".join(steps),
        tools = [_JAR, _JAVAC],
        **kwargs
    )
