"""Prints what the client and the named extras need, so that an image can cache it in a layer.

The lines keep their environment markers, so pip chooses the TensorFlow for its own platform.
The variable TENSORFLOW, unless it is empty, is a requirement to use in place of that choice.
"""

import os
import re
import sys
import tomllib
from collections.abc import Iterator

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]


def requirements_of(extra: str) -> Iterator[str]:
    if extra in ("server", "server-gpu") and (tensorflow := os.environ.get("TENSORFLOW")):
        yield tensorflow
        extra = "server-no-tensorflow"
    for requirement in project["optional-dependencies"][extra]:
        if included := re.fullmatch(r"teletensor\[(.+)\]", requirement):
            yield from requirements_of(included[1])
        else:
            yield requirement


print(*project["dependencies"], sep="\n")
for name in sys.argv[1:]:
    print(*requirements_of(name), sep="\n")
