"""Words for an environment that fails while a run is under way."""

import contextlib
import traceback
from collections.abc import Iterator
from types import FrameType

from agilerl._errors import RunError, UsageError


@contextlib.contextmanager
def naming_the_environment() -> Iterator[None]:
    """It is found in the traceback, so steps pay nothing and any kind of environment counts."""
    try:
        yield
    except (UsageError, RunError):
        raise
    except Exception as error:
        frames = [pair for pair in traceback.walk_tb(error.__traceback__) if _plays(pair[0])]
        if not frames:
            raise
        code, line = frames[-1][0].f_code, frames[-1][1]
        raise RunError(
            f"The environment's {code.co_name} raised {type(error).__name__}: {error} "
            f"({code.co_filename}, line {line})."
        ) from error


def _plays(frame: FrameType) -> bool:
    ours = str(frame.f_globals.get("__name__")).startswith(("agilerl.", "agilerl_"))
    kind = type(frame.f_locals.get(next(iter(frame.f_code.co_varnames), "")))
    is_environment = hasattr(kind, "step") and hasattr(kind, "reset")
    return frame.f_code.co_name in ("step", "reset") and is_environment and not ours
