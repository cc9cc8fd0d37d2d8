"""Prints pip constraints that pin each dependency to the oldest version that we allow."""

import pathlib
import re
import sys
import tomllib

project = tomllib.loads(pathlib.Path("pyproject.toml").read_text("utf-8"))["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["plot"]:
    if not (found := re.fullmatch(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement)):
        sys.exit(f"{requirement!r} in pyproject.toml needs a lower bound, as in 'name>=1.2'.")
    print(f"{found[1]}=={found[2]}")
