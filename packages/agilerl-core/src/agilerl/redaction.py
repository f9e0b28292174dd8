"""Hides secrets and personal data in whatever others will read: journals, reports and exports."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

HIDDEN = "hidden"
_T = TypeVar("_T")

_ANYWHERE = re.compile(
    "passw(or)?d|passphrase|passcode|secret|credential|authori[sz]ation|connectionstring|webhook"
    "|(api|access|auth|ssh|private|licen[cs]e)key|(access|api|auth|refresh|session)token"
)
"""In a name, however its words are joined."""
_WORDS = re.compile(
    r"auth|oauth|bearer|conn|cookies?|creds?|dsn|e?mail|jwt|phone|pwd|sas|ssh|ssn|username"
)
_LAST_WORDS = re.compile(r".*tokens?|key|login|otp|pass|pat|pin|pw|sig|signature|session|user")
_ORDINARY = re.compile(
    r"(action|answer|goal|info|label|mask|obs|observation|prompt|reward|sort|state|text) key"
    r"|(bos|cls|end|eos|mask|pad|per|sep|special|start|stop|unk) tokens?"
)
_PAIR = re.compile(
    r"""(?<![\w-])([\w-]{2,60})(["']?\s?[=:]\s?)(?=("[^"]*"|'[^']*'|\{[^}]*\}|[^\s&;,]+))"""
)
_FLAG = re.compile(r"(?<!\S)(--[\w-]{2,60})( +)(?=([^\s-]\S*))")
_VALUES = re.compile(
    r"""(?<=://)[^\s/]{1,500}(?=@)                                  # a URL's user and password
    | (?<=[Bb]earer\ )[\w.~+/=-]{8,}
    | (?<=Basic\ )(?=[a-zA-Z]*[\d+/=])[A-Za-z\d+/=]{8,}
    | -----BEGIN\ [A-Z\ ]*PRIVATE\ KEY-----[^-]*(-----END[A-Z\ ]*-----)?
    | (?<![\w-])(hf_|sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|AIza|wandb_v1_)
      [\w-]{16,}
    | \b(AKIA|ASIA)[A-Z\d]{16}\b
    | \beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*                             # a JSON web token
    | (?<![\w.+:-])[\w.+-]{1,64}(:[^\s@/]{1,200})?@([\w-]{1,63}\.){1,8}[A-Za-z]{2,24}\b  # e-mail
    """,
    re.VERBOSE,
)


def without_secrets(settings: _T) -> _T:
    """Secrets are known by their names and by their form. The home folder becomes `~`."""
    return without_home(_hidden(settings))


def without_secret_text(data: _T) -> _T:
    """The same for data whose names are not the user's, so that only its text is searched."""
    return without_home(_map_text(data, _hidden_text))


def holds_secrets(settings: object) -> bool:
    return _hidden(settings) != settings


def without_home(value: _T) -> _T:
    """The home folder becomes `~`, since its name is usually the user's."""
    home = os.path.expanduser("~")  # noqa: PTH111, as Path raises where there is none
    pattern = re.compile(rf"(?<![\w.-]){re.escape(home)}(?![\w.-])")
    return _map_text(value, functools.partial(pattern.sub, "~")) if len(home) > 1 else value


def with_home(value: _T) -> _T:
    return _map_text(value, os.path.expanduser)


def _map_text(value: _T, change: Callable[[str], str]) -> _T:
    if isinstance(value, dict):
        return cast(_T, {key: _map_text(item, change) for key, item in value.items()})
    if isinstance(value, list):
        return cast(_T, [_map_text(item, change) for item in value])
    return cast(_T, change(value)) if isinstance(value, str) else value


def _hidden(value: _T) -> _T:
    if isinstance(value, str):
        return cast(_T, _hidden_text(value))
    if isinstance(value, Mapping):
        names = {key: key for key in value} | {"value": value.get("name", value.get("key"))}
        return cast(_T, {key: _entry(names[key], item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        entries = list(map(_entry, _names_within(value), value))
        return cast(_T, entries if isinstance(value, list) else tuple(entries))
    return value


def _entry(name: object, value: object) -> object:
    count = isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 1000)
    count = count or (isinstance(value, int) and "token" in str(name).lower())
    column = re.fullmatch(r"[a-z]+_key [a-z_]{1,15}", f"{name} {value}")  # as `price_key: close`
    if value and not count and _is_secret(str(name)):
        return value if column and not _ANYWHERE.search(str(name).replace("_", "")) else HIDDEN
    return _hidden(value)


def _names_within(entries: Sequence[object]) -> list[object]:
    """In a command line a flag names the next entry, and so does the first of a pair."""
    naming = [item if len(entries) == 2 or str(item)[:1] == "-" else None for item in entries]
    plain = [item if re.fullmatch(r"[\w-]+", str(item)) else None for item in naming]
    return [None, *plain][: len(entries)]


@functools.lru_cache(4096)
def _is_secret(name: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if not words or _ORDINARY.fullmatch(" ".join(words[-2:])):
        return False
    named = any(map(_WORDS.fullmatch, words)) or _LAST_WORDS.fullmatch(words[-1])
    named = named or words[0] == "token"
    return bool(named or _ANYWHERE.search("".join(words)))


def _hidden_text(text: str) -> str:
    text = _VALUES.sub(HIDDEN, text)
    for pattern in (_PAIR, _FLAG):
        parts, end = [], 0
        for found in pattern.finditer(text):
            name, sign = found[1], found[2]
            # "user: ..." and "key: ..." are ordinary prose.
            prose = ":" in sign and sign[0] not in "\"'" and not _ANYWHERE.search(name.lower())
            if found.start() >= end and _is_secret(name) and not (prose and name.isalpha()):
                parts += [text[end : found.end()], HIDDEN]
                end = found.end(3)
        text = "".join(parts) + text[end:]
    return text
