"""Make the root distribution depend on its siblings, which are on no index.

pip is told where they are. uv reads the workspace table instead, and release wheels carry plain
exact pins.
"""

import os
import re
import subprocess
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

ROOT = Path(__file__).resolve().parent
IS_CHECKOUT = (ROOT / "packages").is_dir()
PIP_IS_BUILDING_A_CHECKOUT = IS_CHECKOUT and "PIP_BUILD_TRACKER" in os.environ
PIP_TEMPORARY_FOLDER = re.compile(r"/pip-(install|req-build|wheel|download)-\w{8}(/[^/]+)?$")


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def requirement(name: str, version: str) -> str:
    if not PIP_IS_BUILDING_A_CHECKOUT:
        return f"{name}=={version}"
    if PIP_TEMPORARY_FOLDER.search(ROOT.as_posix()) and (ROOT / ".git").exists():
        # pip deletes this clone but keeps the reference, in its cache and in `pip freeze`.
        origin, commit = git("config", "remote.origin.url"), git("rev-parse", "HEAD")
        origin = origin.replace("file:///", "file://localhost/")  # pip < 24.1 needs a host
        return f"{name} @ git+{origin}@{commit}#subdirectory=packages/{name}"
    # Without the final "/.", older pip reads "x-core" as name-version and caches a stale wheel.
    return f"{name} @ {ROOT.as_uri()}/packages/{name}/."


class Siblings(MetadataHookInterface):
    """Depend on the core, offer each plugin as an extra, and forward the siblings' own extras."""

    def update(self, metadata: dict[str, Any]) -> None:
        if not IS_CHECKOUT:  # a source archive: hatchling reads the answer from its PKG-INFO
            return
        extras: dict[str, list[str]] = {}
        for file in sorted(ROOT.glob("packages/*/pyproject.toml")):
            project = tomllib.loads(file.read_text(encoding="utf-8"))["project"]
            sibling = [requirement(project["name"], metadata["version"])]
            part = project["name"].removeprefix(f"{metadata['name']}-")
            if part == "core":
                metadata["dependencies"], sibling = sibling, []
            else:
                extras[part] = sibling
            for extra, needs in project.get("optional-dependencies", {}).items():
                extras[extra] = extras.get(extra, []) + sibling + needs
        portable = extras.keys() - self.config["particular"]
        extras["all"] = sorted({need for extra in portable for need in extras[extra]})
        extras["dev"] = extras["all"] + self.config["dev"]
        metadata["optional-dependencies"] = extras


class LiveSources(BuildHookInterface):
    """Under `pip install -e`, put the checkout ahead of the copies pip makes of siblings."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable" and PIP_IS_BUILDING_A_CHECKOUT:
            sources = sorted(map(str, ROOT.glob("packages/*/src")))
            pth = Path(self.directory, "_live_sources.pth")
            # pip's build isolation runs this again, and drops as many paths as it then adds.
            missing = f"sorted(set({sources!a}) - set(sys.path))"
            pth.write_text(f"import sys; sys.path[:0] = {missing}\n")
            build_data["force_include_editable"] = {str(pth): pth.name}
