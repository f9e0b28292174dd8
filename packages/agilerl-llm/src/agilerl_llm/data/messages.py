"""Messages and tools, from the forms in which people keep them."""

import ast
import contextlib
import difflib
import json
import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from agilerl.plugin_api import UsageError
from agilerl_llm.data.tables import EVERY_COLUMN, Table
from agilerl_llm.data.transcript import shared_length
from agilerl_llm.data.user_code import brief

_log = logging.getLogger("agilerl")
Message = dict[str, Any]
Messages = list[Message]
TemplateOptions = dict[str, object]
"""What a chat template gets besides the messages."""
SYSTEM = "system"
OPTION_COLUMNS = ("tools", "chat_template_kwargs")
CALLS = ("tool_calls", "function_call", "function_calls")
EXTRA_FIELDS = (*CALLS, "reasoning_content", "reasoning", "thinking")
"""Fields in which the assistant says something."""
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ROLES = {"human": "user", **dict.fromkeys(("gpt", "model", "bot", "ai"), "assistant")}
_SHAREGPT = {"from": "role", "value": "content"}
_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["'].*\}\s*\]\s*""", re.DOTALL)
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


def as_messages(given: object, what: str) -> Messages:
    """With roles and keys in their usual spelling, and no field that is empty but `content`."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if isinstance(given, list | tuple) and given:
        messages = [message for message in map(_message, given) if message]
        if len(messages) == len(given):
            return messages
    raise UsageError(f"{what} must be text, or a list of messages with `role` and `content`.")


def _message(given: object) -> Message | None:
    if not isinstance(given, dict | Mapping):
        return None
    if len(given) == 2 and given.get("role") in USUAL_ROLES and type(given.get("content")) is str:
        return dict(given)
    message = {}
    for key, value in given.items():
        usual = str(key).strip().lower()
        usual = _SHAREGPT.get(usual, usual) if given.keys() >= _SHAREGPT.keys() else usual
        if usual in ("role", "content", "reward", "weight", *EXTRA_FIELDS):
            key = usual
        if key == "content" or (value is not None and (value or key not in EXTRA_FIELDS)):
            message[key] = value
    if not isinstance(role := message.get("role"), str):
        return None
    if "content" not in message and not any(field in message for field in EXTRA_FIELDS):
        return None
    role = unicodedata.normalize("NFKC", role).strip().lower()
    if role not in USUAL_ROLES and (near := difflib.get_close_matches(role, USUAL_ROLES, 1, 0.85)):
        raise UsageError(f"The role {role!r} is unknown. Did you mean {near[0]!r}?")
    message["role"], content = _ROLES.get(role, role), message.setdefault("content", None)
    if isinstance(content, int | float):
        message["content"] = json.dumps(content)
    elif content is None and not any(field in message for field in CALLS):
        message["content"] = ""
    elif isinstance(content, list | Mapping) and role != "tool" and not is_text_parts(content):
        raise UsageError(f"Only text can be a message's content, not {brief(content)}.")
    if "tool_calls" in message:
        message["tool_calls"] = list(map(_call, _objects(message["tool_calls"], "tool_calls")))
    return message


def _call(call: Message) -> Message:
    if "function" not in call:
        outer = {key: call[key] for key in ("id", "type") if key in call}
        function = {key: value for key, value in call.items() if key not in outer}
        call = outer | {"type": "function", "function": function}
    if not isinstance(call["function"], dict) or not call["function"].get("name"):
        raise UsageError(f"A tool call needs its function's `name`: {brief(call)}.")
    return call


def is_text_parts(content: object) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    )


def text_of(message: Message) -> str:
    if isinstance(content := message["content"], str):
        return content
    if is_text_parts(content):
        return "\n".join(part["text"] for part in content)
    return "" if content is None else str(content)


def is_blank(message: Message) -> bool:
    return not text_of(message).strip() and not any(field in message for field in EXTRA_FIELDS)


def parsed(text: str) -> object:
    """What a cell spells in JSON, or in Python as pandas saves it. Otherwise the text itself."""
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text.strip())
    return text


def messages_in(value: object, what: str) -> Messages | None:
    """None if it is text, or a number or other value that stands for its text."""
    if isinstance(value, str):
        if not _LIST_OF_OBJECTS.match(value):
            return None
        if (found := parsed(value)) is value and _LIKE_MESSAGES.fullmatch(value):
            raise UsageError(f"{what} looks like messages, but is not valid JSON: {brief(value)}.")
        if isinstance(found, list) and any(_is_message(item) for item in found):
            return as_messages(found, what)
    if isinstance(value, Mapping) and ("role" in value or value.keys() >= _SHAREGPT.keys()):
        return as_messages([value], what)
    if isinstance(value, list | tuple) and any(isinstance(part, Mapping) for part in value):
        return as_messages(value, what)
    return None


def _is_message(given: object) -> bool:
    fields = (
        {str(k).strip().lower(): v for k, v in given.items()} if isinstance(given, dict) else {}
    )
    role = str(fields.get("role", fields.get("from"))).strip().lower()
    return role in (*USUAL_ROLES, *_ROLES) and not fields.keys().isdisjoint(("content", "value"))


def options_of(values: Mapping[str, object]) -> TemplateOptions:
    """From a row's `tools` and `chat_template_kwargs`."""
    tools, keywords = map(values.get, OPTION_COLUMNS)
    if tools is None and keywords is None:
        return {}
    keywords = parsed(keywords.strip()) if isinstance(keywords, str) else keywords
    if keywords and not isinstance(keywords, Mapping):
        raise UsageError(f"chat_template_kwargs must be an object, not {brief(keywords)}.")
    options = dict(keywords) if isinstance(keywords, Mapping) else {}
    return options | ({"tools": listed} if (listed := _objects(tools, "tools")) else {})


def _objects(given: object, what: str) -> Messages:
    found = parsed(given.strip()) if isinstance(given, str) else given
    found = found if isinstance(found, list | tuple) else [found] if found else []
    listed = [parsed(item) if isinstance(item, str) else item for item in found]
    objects = [item for item in listed if isinstance(item, dict)]
    if len(objects) < len(listed):
        raise UsageError(f"`{what}` must be a list of objects, or its JSON, not {brief(given)}.")
    return objects


def without_other_tools(table: Table) -> Table:
    """A column may be called `tools` and hold only words about them, or a count."""
    cells = [row["tools"] for row in table.rows if row.get("tools") not in (None, "", "[]")]
    items = [item for cell in cells for item in (cell if isinstance(cell, list) else [cell])]
    if not items or not all(isinstance(i, str | int | float) and "{" not in str(i) for i in items):
        return table
    _log.warning("The column `tools` of %s defines no tool, so it is ignored.", table.name)
    return replace(table, rows=[row | {"tools": None} for row in table.rows])


def with_system(table: Table, columns: Sequence[str]) -> Table:
    """ShareGPT keeps a conversation's system message in a column of its own."""
    rows = [dict(row) for row in table.rows]
    for row in rows:
        system = row.pop(SYSTEM, None)
        for column in columns if isinstance(system, str) and system.strip() else ():
            talk = parsed(cell.strip()) if isinstance(cell := row[column], str) else cell
            first = talk[0] if isinstance(talk, list) and talk else None
            if isinstance(first, dict) and SYSTEM not in (first.get("role"), first.get("from")):
                row[column] = [{"role": SYSTEM, "content": system}, *cast(list[object], talk)]
    return replace(table, rows=rows)


def without_padding(table: Table) -> Table:
    """Arrow gives every object of a column the keys of all the others, with None for a value."""

    def stripped(value: object) -> object:
        if isinstance(value, dict):
            kept = (key for key in value if value[key] is not None or key == "content")
            return {key: stripped(value[key]) for key in kept}
        return list(map(stripped, value)) if isinstance(value, list) else value

    def clean(column: str, value: object) -> object:
        listed = value if isinstance(value, list) else []
        talks = any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in listed)
        return stripped(value) if column in OPTION_COLUMNS or talks else value

    if not table.padded:
        return table
    rows = [
        {k: v if k in ("answer", EVERY_COLUMN) else clean(k, v) for k, v in row.items()}
        for row in table.rows
    ]
    return replace(table, rows=rows, padded=False)


def first_difference(conversations: Sequence[Messages]) -> int:
    """Where the responses begin in whole conversations: in a single one, at its first reply."""
    replies = [i for i, m in enumerate(conversations[0]) if m["role"] == "assistant"] or [0]
    if len(conversations) == 1:
        return replies[0]
    return min(
        shared_length(*(map(_comparable, messages) for messages in conversations)), replies[-1]
    )


def without_prompt(prompts: Sequence[Messages], response: Messages) -> Messages:
    """The response without what it repeats of the prompt, in any of the prompt's forms."""
    said = list(map(_comparable, response))
    repeats = [
        count
        for prompt in prompts
        for count in range(1, min(len(prompt) + 1, len(response)))
        if said[:count] == list(map(_comparable, prompt[-count:]))
    ]
    rest = response[max(repeats, default=0) :]
    if "assistant" not in (rest[0]["role"], prompts[0][-1]["role"]):
        raise UsageError(
            "A response must begin with the assistant's message, or repeat the prompt up to it. "
            "For whole conversations, name the same column as the prompt too."
        )
    return rest


def _comparable(message: Message) -> tuple[str, ...]:
    fields = (repr(message.get(field)) for field in EXTRA_FIELDS)
    return message["role"], text_of(message).strip(), *fields


def join_response(prompt: Messages, response: Messages) -> tuple[Messages, str]:
    """As one conversation. A last message of the assistant is continued, and its text is given."""
    last, first = prompt[-1], response[0]
    if last["role"] != "assistant" or first["role"] != "assistant" or "tool_calls" in last:
        return [*prompt, *response], ""
    begun = "" if not text_of(last).strip() else text_of(last)
    first = last | first | ({"content": begun + text_of(first)} if begun else {})
    return [*prompt[:-1], first, *response[1:]], begun
