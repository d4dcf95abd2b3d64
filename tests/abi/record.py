"""Refreshes allfold.abi, the recorded ABI, unless the header has changed incompatibly.

abidw needs debug information, which would cost a second build of the library. So it reads a
stand-in: the header's functions with empty bodies, linked with the library's version script. The
compiler holds the library to the same header, and library_test.py to the same functions.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

HEADER = Path("capi/allfold.h")
VERSION_SCRIPT = Path("capi/allfold.map")
RECORD = Path("tests/abi/allfold.abi")


def describe(header: str, version_script: str, folder: Path) -> Path:
    """Writes abidw's account of a library with this interface, and returns its path."""
    functions = re.findall(r"^(?!typedef)\w[\w *]+\([^;]*\)(?=;)", header, re.MULTILINE)
    # Debug information has no macros, so the constants enter the record as an enum.
    constants = re.findall(r"^#define ALLFOLD_(?!VERSION\b)(\w+) ", header, re.MULTILINE)
    members = ", ".join(f"{name} = ALLFOLD_{name}" for name in constants)
    functions.append("void allfold_macros(macros)")
    bodies = "".join(f'extern "C" {function} {{ __builtin_trap(); }}\n' for function in functions)
    (folder / "allfold.cc").write_text(f"{header}\nenum macros : long {{ {members} }};\n{bodies}")
    (folder / "allfold.map").write_text(version_script)
    # As C++, because in C a parameter's type is int32_t and leads to no enum.
    build = "g++ -g -shared -fPIC -nostdlib allfold.cc -o liballfold.so.1"
    build += " -Wl,-soname,liballfold.so.1,--version-script=allfold.map"
    read = "abidw --no-architecture --no-corpus-path --no-comp-dir-path --no-show-locs"
    read += " --type-id-style hash --out-file allfold.abi liballfold.so.1"
    for command in (build, read):
        subprocess.check_call(command.split(), cwd=folder)
    return folder / "allfold.abi"


def _differences(description: Path, *flags: str) -> str:
    command = ["abidiff", "--no-default-suppression", *flags, str(RECORD), str(description)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    # The two low bits report a failure of abidiff itself.
    if done.returncode & 3:
        done.check_returncode()
    return done.stdout if done.returncode else ""


def _without_added_fields(description: Path) -> Path:
    """Cuts each struct that starts with its `size` to the length in the record.

    abidiff's own suppression for added fields would hide every other change to the struct.
    """
    lengths = {
        struct.get("name"): struct.attrib["size-in-bits"]
        for struct in ElementTree.parse(RECORD).iter("class-decl")
        if struct.find("data-member[@layout-offset-in-bits='0']/var-decl[@name='size']") is not None
    }
    tree = ElementTree.parse(description)
    for struct in tree.iter("class-decl"):
        if length := lengths.get(struct.get("name")):
            for field in struct.findall("data-member"):
                if int(field.attrib["layout-offset-in-bits"]) >= int(length):
                    struct.remove(field)
                    struct.set("size-in-bits", length)
    tree.write(cut := description.with_suffix(".cut"))
    return cut


def incompatibilities(description: Path) -> str:
    """Reports all but additions. abidiff's own verdict would let a parameter's type change."""
    return _differences(_without_added_fields(description), "--no-added-syms")


def changes(description: Path) -> str:
    """Reports additions too."""
    return _differences(description, "--harmless")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        description = describe(HEADER.read_text(), VERSION_SCRIPT.read_text(), Path(folder))
        if report := incompatibilities(description):
            sys.exit(f"{report}\nThis change would break programs built for liballfold.so.1.")
        print(shutil.copyfile(description, os.environ["BUILD_WORKSPACE_DIRECTORY"] / RECORD))


if __name__ == "__main__":
    main()
