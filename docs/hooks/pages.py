"""An MkDocs hook that brings in the files which the manual links to, and builds the navigation.

Links are written for the repository, so that they work on GitHub. Here each file that they reach
gets a page, and they are pointed at that.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
_LINK = re.compile(r"(?ms)^ *(`{3,}).*?^ *\1|`[^`\n]*`|\]\((?!\w+:)(?P<path>[^)#\s]+)")
"""A relative link's path. Code matches too, so that it is passed over."""
_SOURCES = (".py", ".toml", ".yaml", ".md")
_repository_paths: dict[str, str] = {}
"""By the page that is generated from each."""


def on_files(files: Files, config: MkDocsConfig) -> Files:
    manual = [f.src_uri for f in files.documentation_pages() if not f.generated_by]
    waiting, seen = ["README.md", *(f"docs/{page}" for page in manual)], set[str]()
    while waiting:
        if (path := waiting.pop()) in seen:
            continue
        seen.add(path)
        if path.startswith("docs/") and not path.endswith(".md"):
            continue
        text = _markdown(path)
        waiting += [_resolved(path, link["path"]) for link in _LINK.finditer(text) if link["path"]]
        if not path.startswith("docs/"):
            _repository_paths[_page_of(path)] = path
            files.append(File.generated(config, _page_of(path), content=text))
    config.nav = _navigation([file.src_uri for file in files.documentation_pages()])
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    own = page.file.src_uri

    def pointed(link: re.Match[str]) -> str:
        if not link["path"]:
            return link[0]
        target = _resolved(_repository_paths.get(own, f"docs/{own}"), link["path"])
        return f"]({posixpath.relpath(_page_of(target), posixpath.dirname(own) or '.')}"

    return _LINK.sub(pointed, markdown)


def _resolved(source: str, link: str) -> str:
    """As a path in the repository. A folder's listing links to what is in it."""
    folder = source if (ROOT / source).is_dir() else posixpath.dirname(source)
    path = posixpath.normpath(posixpath.join(folder, link))
    if path.startswith("..") or not (ROOT / path).exists():
        raise PluginError(f"{source} links to {link}, which is not in the repository.")
    return path


def _page_of(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return "index.md" if path == "README.md" else f"project/{path.removesuffix('.md')}.md"


def _markdown(path: str) -> str:
    """A page as it is, a source file as one block of code, and a folder as a list."""
    file = ROOT / path
    if file.is_dir():
        found = sorted(f.relative_to(file).as_posix() for f in file.rglob("*"))
        shown = [name for name in found if name.endswith(_SOURCES) and not name.startswith(".")]
        return "\n".join([f"# `{path}`\n", *(f"- [`{name}`]({name})" for name in shown)])
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".md":
        return text
    return f"# `{path}`\n\n`````{file.suffix[1:] or 'text'}\n{text.rstrip()}\n`````\n"


def _navigation(pages: list[str]) -> list[object]:
    """The manual's pages come in the order of the README's table, and a row's stay together."""
    table = (ROOT / "README.md").read_text(encoding="utf-8").partition("\n## Manual\n")[2]
    rows = re.findall(r"(?m)^\| \[(.*?)\](.*)", table)
    groups = {title: re.findall(r"\(docs/([^)#]+)", rest) for title, rest in rows}
    listed = {"index.md", *(page for group in groups.values() for page in group)}
    others = [page for page in pages if page not in listed]
    project = sorted(page for page in others if page.startswith("project/"))
    examples = [page for page in project if page.startswith("project/examples/")]
    return [
        {"Home": "index.md"},
        *({title: group if len(group) > 1 else group[0]} for title, group in groups.items()),
        *(page for page in others if "/" not in page),
        {"API reference": [page for page in others if page.startswith("reference/")]},
        {"Examples": [{_repository_paths[p].removeprefix("examples/"): p} for p in examples]},
        {"Project": [page for page in project if page not in examples]},
    ]
