"""Manifests in other libraries' formats, which plugins translate."""

from collections.abc import Mapping
from typing import Protocol

from agilerl.plugins.registry import registry


class ManifestFormat(Protocol):
    def claims(self, content: Mapping[str, object]) -> bool: ...

    def translate(self, content: Mapping[str, object]) -> dict[str, object]: ...


def format_of(content: Mapping[str, object]) -> ManifestFormat | None:
    """None if it is ours."""
    entries = registry().entries("manifest_format")
    formats = (registry().load("manifest_format", entry.name) for _, entry in entries)
    return next((format for format in formats if format.claims(content)), None)
