"""Print pip constraints that pin each requirement in pyproject.toml to its lower bound.

With ``--extras``, only those of the extras, which may need newer versions of the others.
"""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
requirements = [each for extra in project["optional-dependencies"].values() for each in extra]
if "--extras" not in sys.argv:
    requirements += project["dependencies"]
for requirement in sorted(set(requirements)):
    if bound := re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", requirement):
        print(f"{bound[1]}=={bound[2]}")
