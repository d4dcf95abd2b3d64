"""Gives the jar, its sources and its POM the names that they have in a Maven repository."""

import shutil

from contents import read_arguments, read_version


def main() -> None:
    output, inputs = read_arguments()
    version = read_version(inputs["allfold.h"])
    for ending in (".jar", "-sources.jar", ".pom"):
        shutil.copyfile(inputs[f"allfold{ending}"], output / f"allfold-{version}{ending}")


if __name__ == "__main__":
    main()
