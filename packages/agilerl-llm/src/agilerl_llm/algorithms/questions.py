"""What `act` is given: one question, or several."""

import numbers
from collections.abc import Iterable, Mapping

from agilerl.plugin_api import UsageError


def several_questions(given: object) -> list[object] | None:
    """The items of a list, array or column, unless they are the messages of one conversation."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return None
    if not isinstance(given, list | tuple):
        if getattr(given, "ndim", 1) != 1 or isinstance(given, set | frozenset):
            raise UsageError(f"act takes a list of questions, not a {type(given).__name__}.")
        return list(given)
    return None if any(isinstance(item, Mapping) for item in given) else list(given)


def one_question(given: object) -> object:
    """Nothing is asked in the words of its `repr`, but for a number."""
    if isinstance(given, Mapping) and "role" in given:
        return [given]
    if isinstance(given, str) or (isinstance(given, numbers.Number) and given == given):
        return given
    if isinstance(given, list | tuple) and any(isinstance(item, Mapping) for item in given):
        return given
    raise UsageError(
        "A question is text, or a list of messages with `role` and `content`, not "
        f"{given!r:.60}. For several, give a list of those."
    )
