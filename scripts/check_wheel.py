"""Fail unless a wheel holds exactly the tracked source files. The package list in pyproject.toml is kept by hand.

Usage: check_wheel.py WHEEL CHECKOUT
"""

import subprocess
import sys
import zipfile

MAPPED_PACKAGES = ("converters", "darknet_cfg", "eval")


def main(wheel: str, checkout: str) -> str | None:
    command = ["git", "ls-files", "codebrim_tools", *MAPPED_PACKAGES]
    tracked = subprocess.check_output(command, cwd=checkout, text=True).split()
    expected = {name if name.startswith("codebrim_tools/") else f"codebrim_tools/{name}" for name in tracked}
    expected -= {f"codebrim_tools/{link}" for link in MAPPED_PACKAGES}
    actual = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    if actual != expected:
        return f"missing from the wheel: {sorted(expected - actual)}; not tracked: {sorted(actual - expected)}"
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
