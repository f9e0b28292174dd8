"""A journal's values as the page takes them: finite numbers and short text."""

import json
import math
from collections.abc import Mapping
from typing import Any

Number = int | float
_LONGEST = 200


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def number(value: Any) -> Number:
    """Six digits are more than a chart shows, and a third of the text."""
    if not is_number(value):
        raise TypeError(f"{value!r} is not a number")
    return value if type(value) is int else float(f"{value:.6g}")


def optional_number(value: Any) -> Number | None:
    return None if value is None else number(value)


def brief(value: Any) -> str:
    if type(value) is float:
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    if type(value) is list:
        return shortened(f"[{', '.join(map(brief, value))}]")
    return shortened(exact(value))


def exact(value: Any) -> str:
    return value if type(value) is str else json.dumps(value, ensure_ascii=False)


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else text[: _LONGEST - 1] + "…"


def dotted(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys joined with dots, as `--set` takes them."""
    flat: dict[str, Any] = {}
    for key, value in mapping.items():
        if type(value) is dict:
            flat |= dotted(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
