"""The review front end as one inline script: a browser loads no module from a file:// URL."""

import base64
import hashlib
import re
from graphlib import TopologicalSorter
from importlib import resources

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";\n', re.MULTILINE)
_TEMPLATES = resources.files("codebrim_tools.report.templates")


def read_viewer_library() -> str:
    """OpenSeadragon, with the license that its copies must carry."""
    names = "openseadragon.LICENSE.txt", "openseadragon.min.js"
    return "/*\n{}*/\n{}".format(*((_TEMPLATES / "vendor" / name).read_text("utf-8") for name in names))


def bundle_modules() -> str:
    """The modules, each after its imports. They share one scope, so a repeated top-level name is a syntax error."""
    files = sorted((file for file in (_TEMPLATES / "review").iterdir() if file.name.endswith(".js")), key=str)
    sources = {file.name: file.read_text("utf-8") for file in files}
    order = TopologicalSorter({name: _IMPORT.findall(source) for name, source in sources.items()}).static_order()
    return "\n".join(_IMPORT.sub("", sources[name]) for name in order)


def format_script_source(script: str) -> str:
    """The Content-Security-Policy source that permits the inline `script`."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
