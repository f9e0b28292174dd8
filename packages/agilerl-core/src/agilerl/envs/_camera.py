"""Pictures of an evaluation's first episode."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agilerl._errors import RunError, UsageError
from agilerl.envs._probe import undisturbed

RENDER_MODE = "rgb_array"
_ADVICE = (
    f'A video needs an environment that draws pictures with render_mode="{RENDER_MODE}". A '
    "function that makes one must take that keyword, or set it."
)
_USUAL_RATE = 30


@contextlib.contextmanager
def offscreen() -> Iterator[None]:
    """Without a display, pygame's search for a screen and a speaker prints errors."""
    bare = sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}
    unset = {"SDL_VIDEODRIVER", "SDL_AUDIODRIVER"} - os.environ.keys() if bare else set()
    os.environ.update(dict.fromkeys(unset, "dummy"))
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


class Camera:
    """As a wrapper, it films the first environment that it is given, and returns each as it is.

    It replaces that one's `reset` and `step`, so any kind of environment will do.
    """

    def __init__(self, show: Callable[[NDArray[np.uint8], float], None]) -> None:
        """`show` takes each picture, and how many make a second."""
        self._show, self._rate = show, _USUAL_RATE
        self._render: Callable[[], Any] | None = None
        self._first: NDArray[np.uint8] | None = None
        self._env: Any = None
        self._replaced: dict[str, Any] = {}
        self.steps, self._over, self._busy = 0, False, False

    @property
    def aimed(self) -> bool:
        return self._render is not None

    def aim(self, render: Callable[[], Any], metadata: Mapping[str, Any]) -> None:
        """For lanes that call `after_reset` and `after_step` themselves."""
        self._render, self._rate = render, metadata.get("render_fps") or _USUAL_RATE

    def __call__(self, env: Any) -> Any:
        if self.aimed:
            return env
        self.aim(lambda: env.render(), getattr(env, "metadata", None) or {})
        if (mode := getattr(env, "render_mode", None)) not in (None, RENDER_MODE):
            raise UsageError(f"The environment has render_mode={mode!r}. {_ADVICE}")
        self._env, self._replaced = env, {k: vars(env).get(k) for k in ("reset", "step")}
        vars(env).update(
            reset=self._followed(env.reset, self.after_reset),
            step=self._followed(env.step, self.after_step),
        )
        return env

    def _followed(self, method: Callable[..., Any], then: Callable[[], None]) -> Any:
        @functools.wraps(method)
        def filmed(*arguments: Any, **options: Any) -> Any:
            inner, self._busy = self._busy, True  # some environments take a step within `reset`
            try:
                result = method(*arguments, **options)
            finally:
                self._busy = inner
            # With None for an action, a turn-based game only removes a player.
            if not inner and not (then == self.after_step and arguments[0] is None):
                then()
            return result

        return filmed

    def release(self) -> None:
        for name, before in self._replaced.items():
            del vars(self._env)[name]
            if before is not None:
                vars(self._env)[name] = before
        self._replaced = {}

    def after_reset(self) -> None:
        """A task may be tried out first, so the episode is the one in which a step is taken."""
        self._over = self.steps > 0
        if not self._over:
            try:
                self._first = self._picture()
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".removesuffix(": ")
                raise UsageError(f"The environment cannot render ({cause}). {_ADVICE}") from error

    def after_step(self) -> None:
        if self._over:
            return
        if self._first is not None:
            self._show(self._first, self._rate)
        self._first, self.steps = None, self.steps + 1
        try:
            picture = self._picture()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise RunError(f"Rendering failed at step {self.steps} ({cause}).") from error
        self._show(picture, self._rate)

    def _picture(self) -> NDArray[np.uint8]:
        """[height, width, 3]. Drawing it must use up none of the episode's random numbers."""
        assert self._render is not None
        own = getattr(getattr(self._env, "unwrapped", None), "np_random", None)
        bits = own.bit_generator if isinstance(own, np.random.Generator) else None
        state = bits.state if bits else {}
        with undisturbed():
            drawn = self._render()
        if bits:
            bits.state = state
        if not isinstance(drawn, np.ndarray):
            raise TypeError(f"`render` gave {type(drawn).__name__}, not an array")
        picture = drawn[..., None] if drawn.ndim == 2 else drawn
        shaped = picture.ndim == 3 and picture.shape[2] in (1, 3, 4) and picture.size
        if not shaped or picture.dtype.kind not in "iu":
            raise TypeError(f"`render` gave {drawn.dtype} of shape {drawn.shape}, not RGB bytes")
        return picture[..., [0, 1, 2] if picture.shape[2] > 1 else [0, 0, 0]].astype(np.uint8)
