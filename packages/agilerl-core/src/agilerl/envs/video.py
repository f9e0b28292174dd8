"""A video of an evaluation's first episode."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agilerl.envs.randomness import undisturbed
from agilerl.errors import RunError, UsageError, WriteError, number
from agilerl.plugins.extras import import_extra
from agilerl.storage import PathLike, write_atomically

_H264 = "h264", {"preset": "veryfast", "crf": "20"}
_CODECS: dict[str, tuple[str, dict[str, str]]] = {
    ".gif": ("gif", {}),
    ".mkv": _H264,
    ".mov": _H264,
    ".mp4": _H264,
    ".webm": ("vp9", {"deadline": "realtime", "cpu-used": "6", "crf": "24", "b": "0"}),
}
_FASTEST_GIF = 50
"""Browsers play a faster one at 10 frames a second."""


@contextlib.contextmanager
def recording(path: PathLike) -> Iterator["Video"]:
    """The file appears, whole, once the block has ended well."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in _CODECS:
        raise UsageError(f"A video's name must end in one of {', '.join(_CODECS)}, unlike {path}.")
    av = import_extra("av", "A video", "video")
    if path.is_dir():
        raise UsageError(f"Cannot write {path}: it is a folder.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix=".filming", dir=path.parent)
    except OSError as error:
        raise UsageError(str(WriteError.of(path, error))) from None
    with folder:
        aside = Path(folder.name, path.name).absolute()  # or FFmpeg may read a protocol into it
        video = Video(av, aside, path)
        try:
            yield video
        except BaseException:
            with contextlib.suppress(WriteError):
                video.close()
            raise
        video.close()
        write_atomically(path, aside.replace)


class Video:
    """The first picture decides the size, to which later ones are scaled."""

    def __init__(self, av: ModuleType, file: Path, name: Path) -> None:
        self._av, self._file, self._name = av, file, name
        self._codec, self._options = _CODECS[file.suffix.lower()]
        self._container: Any = None
        self._palette: Any = None
        self._pictures, self._frames = 0, 0

    def add(self, picture: NDArray[np.uint8], rate: float) -> None:
        if self._codec != "gif":  # colour is stored for squares of four pixels
            height, width = picture.shape[:2]
            picture = np.pad(picture, [(0, height % 2), (0, width % 2), (0, 0)], mode="edge")
        with self._writing():
            if self._container is None:
                self._open(picture, number("render_fps", rate, 0.01, 10_000))
            due, self._pictures = self._pictures * self._kept >= self._frames, self._pictures + 1
            if due:
                self._encode(np.ascontiguousarray(picture))

    def _open(self, first: NDArray[np.uint8], rate: float) -> None:
        height, width = first.shape[:2]
        wanted = Fraction(rate).limit_denominator(1001)
        actual = min(wanted, Fraction(_FASTEST_GIF)) if self._codec == "gif" else wanted
        self._kept, self._tick = actual / wanted, 1 / actual
        self._container = self._av.open(str(self._file), "w")
        self._stream = stream = self._container.add_stream(self._codec, actual, self._options)
        stream.width, stream.height = width, height
        stream.pix_fmt = "pal8" if self._codec == "gif" else "yuv420p"
        if self._codec == "gif":
            self._palette = self._palette_filter(height, width)

    def _palette_filter(self, height: int, width: int) -> Any:
        """Each frame gets its own best 256 colours, so that none has to be held."""
        graph = self._av.filter.Graph()
        source = graph.add_buffer(width=width, height=height, format="rgb24", time_base=self._tick)
        both, colours = graph.add("split"), graph.add("palettegen", "stats_mode=single")
        painted = graph.add("paletteuse", "new=1:dither=none")
        source.link_to(both)
        both.link_to(painted, 0, 0)
        both.link_to(colours, 1, 0)
        colours.link_to(painted, 0, 1)
        painted.link_to(graph.add("buffersink"))
        graph.configure()
        return graph

    def _encode(self, picture: NDArray[np.uint8]) -> None:
        frame = self._av.VideoFrame.from_ndarray(picture, format="rgb24")
        frame = frame.reformat(self._stream.width, self._stream.height)
        frame.pts, frame.time_base, self._frames = self._frames, self._tick, self._frames + 1
        self._write_frame(frame)

    def _write_frame(self, frame: object) -> None:
        """None ends the video."""
        if self._palette is None:
            self._container.mux(self._stream.encode(frame))
            return
        self._palette.push(frame)
        with contextlib.suppress(BlockingIOError, EOFError):
            while True:
                self._container.mux(self._stream.encode(self._palette.pull()))
        if frame is None:
            self._container.mux(self._stream.encode(None))

    def close(self) -> None:
        if self._container is not None:
            with self._writing(), self._container:
                self._write_frame(None)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, self._av.FFmpegError) as error:
            raise WriteError.of(self._name, error) from error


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
        self._show = show
        self._rate: float = _USUAL_RATE
        self._render: Callable[[], object] | None = None
        self._first: NDArray[np.uint8] | None = None
        self._env: object = None
        self._replaced: dict[str, object] = {}
        self.steps, self._over, self._busy = 0, False, False

    @property
    def aimed(self) -> bool:
        return self._render is not None

    def aim(self, render: Callable[[], object], metadata: Mapping[str, float]) -> None:
        """For a `VecEnv` that calls `after_reset` and `after_step` itself."""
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

    def _followed(
        self, method: Callable[..., object], then: Callable[[], None]
    ) -> Callable[..., object]:
        @functools.wraps(method)
        def filmed(*arguments: object, **options: object) -> object:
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
        rng = getattr(getattr(self._env, "unwrapped", None), "np_random", None)
        bits = rng.bit_generator if isinstance(rng, np.random.Generator) else None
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
