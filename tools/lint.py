"""./dev lint: checks formatting, and runs each language's linter."""

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools import bazel, clang_tidy, rust
from tools.sources import ROOT, Sources, run_on


def _clang_tidy(sources: Sources) -> bool:
    # The adapters in this folder do not compile without an optional dependency.
    files = [f for f in sources.of("c", "c++", "cuda") if f.parent != Path("bench/gpu/engines")]
    units = [file for file in files if file.suffix not in (".h", ".cuh")]
    # A header is checked through the files that include it, or alone if none of these does.
    text = "".join((ROOT / file).read_text() for file in files)
    return clang_tidy.check(units + [f for f in files if f not in units and f'"{f}"' not in text])


def _mypy(sources: Sources) -> bool:
    # Scripts in different folders may share a name, so each import root is a run of its own.
    roots = defaultdict(list)
    for file in sources.of("python"):
        if "tests" in file.parts or file.stem.startswith("test_") or file.stem.endswith("_test"):
            continue
        roots[next(p for p in file.parents if not (ROOT / p / "__init__.py").exists())].append(file)
    results = [run_on(["mypy", "--no-error-summary"], files) for files in roots.values()]
    return all(results)


def _golangci_lint(sources: Sources) -> bool:
    modules = {
        next((p for p in file.parents if (ROOT / p / "go.mod").exists()), file.parent)
        for file in sources.of("go")
    }
    if not modules:
        return True
    bazel.output("build", "//bindings/go:cache")
    command = ["golangci-lint", "run", "--allow-parallel-runners", "--show-stats=false"]
    command += [f"--config={ROOT}/.golangci.yml"]
    with tempfile.TemporaryDirectory() as folder:
        # cgo needs the header; nothing is linked.
        Path(folder, "allfold.pc").write_text(
            f"Name: allfold\nDescription: Header only\nVersion: 0\nCflags: -I{ROOT}/capi\n"
        )
        env = os.environ | {"PKG_CONFIG_PATH": folder, "CPATH": f"{ROOT}/capi"}
        # With the flags that filled it, this cache spares compiling the standard library.
        cache = ROOT / "bazel-bin/bindings/go/cache"
        subprocess.check_call(["cp", "-rL", "--no-preserve=mode", cache, folder])
        env |= {"GOCACHE": f"{folder}/cache", "GOFLAGS": "-trimpath", "CGO_CFLAGS": "-O2"}
        env["GOGC"] = "400"  # Collecting garbage less often saves a fifth of the time.
        runs = [subprocess.run(command, cwd=ROOT / m, env=env, check=False) for m in modules]
    return all(run.returncode == 0 for run in runs)


def _javac(sources: Sources) -> bool:
    files = sources.of("java")
    if not files:
        return True
    # The classes that SWIG generates are in the jars that the binding builds.
    jars = bazel.output("query", r'filter("\.jar$", kind("generated file", //bindings/...:*))')
    if jars:
        bazel.output("build", *jars.split())
    class_path = [f"bazel-bin/{label[2:].replace(':', '/')}" for label in jars.split()]
    for pattern in ("junit*.jar", "opentest4j*.jar", "apiguardian*.jar", "hamcrest*.jar"):
        class_path += map(str, Path("/usr/share/java").glob(pattern))
    with tempfile.TemporaryDirectory() as classes:
        # -path: the manifests of Debian's jars name optional jars that are not installed.
        command = ["javac", "--release=17", "-Xlint:all,-path", "-Werror", "-proc:none"]
        command += ["-implicit:none", "-d", classes, "-cp", ":".join(class_path)]
        return run_on(command, [file for file in files if file.name != "module-info.java"])


def _tool(command: str, *languages: str) -> Callable[[Sources], bool]:
    return lambda sources: run_on(command.split(), sources.of(*languages))


# Bazel does one thing at a time. So that most checks can run beside the tests, clang-tidy asks it
# before they start, and the two that need its outputs come last.
_CHECKS = {
    "clang-tidy": _clang_tidy,
    "clang-format": _tool(
        "clang-format --dry-run -Werror --ferror-limit=2", "c", "c++", "cuda", "java"
    ),
    "buildifier": _tool("buildifier -mode=check -lint=warn", "starlark"),
    "shellcheck": _tool("shellcheck --external-sources", "shell"),
    "ruff format": _tool("ruff format --quiet --diff", "python"),
    "ruff": _tool("ruff check --quiet", "python"),
    "mypy": _mypy,
    "rustfmt": lambda sources: rust.rustfmt(sources, "--check"),
    "clippy": rust.clippy,
    "golangci-lint": _golangci_lint,
    "javac": _javac,
}


def main() -> int:
    sources = Sources(sys.argv[1:])
    start = time.monotonic()
    # clang-tidy takes longer than the rest together, so they run beside it.
    with ThreadPoolExecutor(2) as pool:
        results = {name: pool.submit(check, sources) for name, check in _CHECKS.items()}
    failed = [name for name, result in results.items() if not result.result()]
    verdict = "failed: " + ", ".join(failed) if failed else "clean"
    print(f"lint: {verdict} ({time.monotonic() - start:.0f} s)")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
