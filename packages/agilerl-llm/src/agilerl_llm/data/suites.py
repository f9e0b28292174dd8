"""The environments of GEM and OpenEnv, behind the interface of a text environment."""

import contextlib
import functools
import json
import re
import typing
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any

from agilerl.plugin_api import UsageError, import_extra

_GEM = re.compile(r"gem:(.+:.+)|(\w+:[\w:-]*-v\d+[\w-]*)")
_URL = re.compile(r"https?://\S+")
_BOOKKEEPING = ("done", "reward", "metadata")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


def names_suite(name: str) -> bool:
    """Whether it is an id of GEM, or the address of an OpenEnv server."""
    return bool(_GEM.fullmatch(name) or _URL.fullmatch(name))


def factory_named(name: str) -> Callable[..., object] | None:
    if _URL.fullmatch(name):
        client = import_extra("openenv.core.generic_client", name, "openenv").GenericEnvClient
        make = functools.partial(client, base_url=name)
    elif found := _GEM.fullmatch(name):
        make = functools.partial(import_extra("gem", name, "gem").make, found[1] or found[2])
    else:
        return None
    make.__name__ = name  # type: ignore[attr-defined]
    return make


def as_text_env(env: object) -> object:
    is_open = any(kind.__module__.startswith("openenv.") for kind in type(env).__mro__)
    return OpenEnv(env) if is_open else env


class OpenEnv:
    """Around an OpenEnv client, or an `Environment` itself. An action with one field is the reply,
    or the number in it. Any other is a JSON object in the reply, and the model is told its schema.
    """

    def __init__(self, env: Any) -> None:
        client = getattr(env, "async_client", env)
        self.env = client.sync() if hasattr(client, "sync") else env
        self._action_class = _action_class(client)
        if self._action_class:
            schema = self._action_class.model_json_schema()
        elif url := getattr(client, "base_url", None):
            address = re.sub(r"^ws", "http", url).rstrip("/")
            with urllib.request.urlopen(f"{address}/schema", timeout=60) as answer:
                schema = json.load(answer)["action"]
        else:
            raise UsageError(
                "Its step needs a type hint for the action, to show which fields it has"
            )
        self._fields = {k: v for k, v in schema["properties"].items() if k != "metadata"}
        self._required = schema.get("required") or list(self._fields)
        kind = self._fields[self._required[0]].get("type") if len(self._required) == 1 else None
        self._kind = kind if kind in ("string", "integer", "number") else "object"
        described = {"properties": self._fields, "required": schema.get("required", [])}
        self._how = {
            "string": "",
            "object": f"Reply with a JSON object of this schema: {json.dumps(described)}",
        }.get(self._kind, f"Reply with a number, as the {self._required[0]}.")

    def reset(self, seed: int) -> tuple[str, dict[str, str]]:
        return _text(self.env.reset(seed=seed)), {"suffix": self._how}

    def step(self, reply: str) -> tuple[str, object, bool, bool, dict[str, str]]:
        try:
            action = self._action(reply)
        except ValueError:  # pydantic's errors are such too
            return f"That is no valid action. {self._how}", 0.0, False, False, {}
        try:
            result = self.env.step(action)
        except RuntimeError as error:
            if "VALIDATION_ERROR" not in str(error):  # the server has checked what we cannot
                raise
            return f"That is no valid action. {self._how}", 0.0, False, False, {}
        return _text(result), result.reward or 0.0, result.done, False, {}

    def close(self) -> None:
        self.env.close()

    def _action(self, reply: str) -> object:
        if self._kind == "object":
            fields = json.JSONDecoder().raw_decode(reply, reply.index("{"))[0]
        elif self._kind == "string":
            fields = {self._required[0]: reply}
        elif number := _NUMBER.search(reply):
            fields = {self._required[0]: (int if self._kind == "integer" else float)(number[0])}
        else:
            raise ValueError(reply)
        return self._action_class(**fields) if self._action_class else fields


def _action_class(env: object) -> Any:
    """From the class's type arguments, or the hint on its step."""
    bases = (base for kind in type(env).__mro__ for base in vars(kind).get("__orig_bases__", ()))
    candidates = [first for base in bases for first in typing.get_args(base)[:1]]
    with contextlib.suppress(NameError, StopIteration):
        candidates.append(next(iter(typing.get_type_hints(env.step).values())))  # type: ignore[attr-defined]
    models = (kind for kind in candidates if hasattr(kind, "model_json_schema"))
    return next((kind for kind in models if kind.model_fields.keys() - {"metadata"}), None)


def _text(result: object) -> str:
    """An only field's text, or else a line for each field that has a value."""
    seen = getattr(result, "observation", result) if not hasattr(result, "model_dump") else result
    fields = seen if isinstance(seen, Mapping) else seen.model_dump(mode="json")  # type: ignore[attr-defined]
    shown = {
        k: v for k, v in fields.items() if k not in _BOOKKEEPING and v not in (None, "", [], {})
    }
    texts = {
        k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in shown.items()
    }
    if len(texts) == 1 and isinstance(next(iter(shown.values())), str):
        return next(iter(texts.values()))
    return "\n".join(f"{key}: {text}" for key, text in texts.items()) or "Go on."
