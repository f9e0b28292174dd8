"""Joins the data, the scripts and plotly.js into one file that may request nothing."""

import base64
import functools
import hashlib
import importlib.resources
import importlib.util
import json
import re
from pathlib import Path
from typing import Any

from agilerl.errors import UsageError

_SCRIPTS = ("elements", "charts", "family", "tree", "samples", "run", "comparison", "main")


def document(runs: list[dict[str, Any]]) -> bytes:
    before, after = _frame()
    data = json.dumps(runs, allow_nan=False, separators=(",", ":"))
    # Without "<", no text of a run can end its element.
    return b"".join((before, data.replace("<", "\\u003c").encode(), after))


@functools.cache
def _frame() -> tuple[bytes, bytes]:
    """What comes before the data, and what comes after."""
    ours = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    scripts = {"plotly": _plotly(), "script": ours}
    # Naming the scripts by their hashes lets no other script run.
    hashes = " ".join(f"'sha256-{_sha256(script)}'" for script in scripts.values())
    parts = scripts | {"hashes": hashes, "style": _asset("page.css")}
    before, after = (
        re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], half).encode()
        for half in _asset("page.html").split("{{data}}")
    )
    return before, after


def _asset(name: str) -> str:
    return (importlib.resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _plotly() -> str:
    """Found without importing plotly, of which only this file is used."""
    spec = importlib.util.find_spec("plotly")
    path = spec and spec.origin and Path(spec.origin).with_name("package_data") / "plotly.min.js"
    if not path or not path.is_file():
        raise UsageError("report.html needs plotly's plotly.min.js. Run: pip install plotly")
    return path.read_text(encoding="utf-8").replace("</script", "<\\/script")


def _sha256(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
