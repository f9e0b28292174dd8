"""A video file, written a frame at a time."""

import contextlib
import tempfile
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agilerl._errors import UsageError, WriteError, number
from agilerl._storage import PathLike, write_atomically
from agilerl.plugins._extras import import_extra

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

    def __init__(self, av: Any, file: Path, name: Path) -> None:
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
        self._pass_on(frame)

    def _pass_on(self, frame: Any) -> None:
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
                self._pass_on(None)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, self._av.FFmpegError) as error:
            raise WriteError.of(self._name, error) from error
