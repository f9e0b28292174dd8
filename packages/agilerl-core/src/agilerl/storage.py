"""The one file format: safetensors, with the rest of a state as JSON in its header.

Reading a file runs no code from it.
"""

import contextlib
import functools
import json
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from agilerl.errors import RunError, UsageError, WriteError
from agilerl.protocols import Piece

FORMAT = 2
MAX_DEPTH, MAX_TEXT = 100, 10**9
"""Of a state's JSON: its levels, and its bytes."""
_KINDS = ("agent", "checkpoint", "piece")
_IN_HEADER = 10**7
"""Longer JSON goes among the tensors, since safetensors reads no header over 100 MB."""
_LAYOUT_ERRORS = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, MemoryError, RuntimeError),
    *(StopIteration, TypeError, ValueError),
)
Tensors = dict[str, torch.Tensor]
PathLike = str | os.PathLike[str]
_RETRIES = (0.01, 0.05, 0.2, 1, 2, 5)


class DamagedFileError(UsageError):
    """The file is not what was written."""


def write_atomically(
    path: Path, content: bytes | Callable[[Path], object], private: bool = False
) -> None:
    """After a crash at any moment, `path` holds either its old content or all of the new.

    `content` is bytes, or a function that writes a file at the path which it is given. Only
    its owner can read a `private` file.
    """
    # A folder, since safetensors adds a file of its own, which a crash would leave behind.
    # The processes of one launch may all save the same agent.
    folder = path.with_name(f".{path.name}.writing{os.environ.get('RANK', '')}")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        temporary = folder / path.name
        temporary.touch()
        default_mode = temporary.stat().st_mode
        if isinstance(content, bytes):
            temporary.write_bytes(content)
        else:
            content(temporary)
        temporary.chmod(0o600 if private else default_mode)  # safetensors lets only the owner read
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        _replace(temporary, path)
    except (OSError, safetensors.SafetensorError) as error:
        raise WriteError.of(path, error) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while a reader, such as a virus scanner, has either open."""
    for seconds in _RETRIES if os.name == "nt" else ():
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


def save(
    path: PathLike,
    kind: str,
    state: Mapping[str, object],
    save_piece: Callable[[Piece], str] | None = None,
    private: bool = False,
) -> str:
    """Returns the checksum. `save_piece` stores a named piece elsewhere, and says where."""
    text, tensors = _split(state, save_piece)
    if len(text) > MAX_TEXT:
        raise UsageError(f"This {kind} has more than {MAX_TEXT:,} bytes besides its tensors.")
    header = {"format": str(FORMAT), "kind": kind, "state": text, "crc32": _crc32(text, tensors)}
    if len(text) > _IN_HEADER:
        tensors["state"] = _as_tensor(header.pop("state"))
    write = functools.partial(safetensors.torch.save_file, tensors, metadata=header)
    write_atomically(Path(path), write, private)
    return header["crc32"]


def read(
    path: PathLike,
    kind: str,
    read_piece: Callable[[str], object] | None = None,
    crc32: str | None = None,
    mapped: bool = False,
) -> dict[str, Any]:
    """`read_piece` loads a named piece. With `crc32`, the file must be the one that had it.

    If `mapped`, tensors stay in the file until they are used, for a reader that keeps only a part.
    """
    if not Path(path).is_file():
        raise UsageError(f"There is no saved {kind} at {path}.")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            # Cloned, since a tensor that maps the file would change with it.
            keep = (lambda tensor: tensor) if mapped else torch.clone
            tensors = {key: keep(file.get_tensor(key)) for key in file.keys()}  # noqa: SIM118
        version, found = int(header["format"]), header["kind"]
        text = header["state"] if "state" in header else _as_text(tensors.pop("state"))
    except (safetensors.SafetensorError, *_LAYOUT_ERRORS) as error:
        raise DamagedFileError(
            f"{path} is damaged, or is not an agilerl {kind} ({error})."
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error}") from None
    refuse_newer(version, path)
    if {header.get("crc32"), crc32} - {None} != {_crc32(text, tensors)} or "crc32" not in header:
        raise DamagedFileError(f"{path} is damaged: its checksum does not match its content.")
    if found not in (kind, *_KINDS):
        raise DamagedFileError(f"{path} is damaged: it calls itself {found!r}.")
    if found != kind:
        raise UsageError(f"{path} holds a saved {found}, not a saved {kind}.")
    with interpreting(path):
        return _joined(text, tensors, read_piece)


@contextlib.contextmanager
def interpreting(path: PathLike) -> Iterator[None]:
    """Wrap code that assumes a file's layout, so that a mismatch is a `DamagedFileError`."""
    try:
        yield
    except (UsageError, RunError):
        raise
    except _LAYOUT_ERRORS as error:
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise DamagedFileError(f"{path} does not hold what agilerl writes ({cause}).") from error


def dumps(state: object) -> bytes:
    """A state as bytes for another process. Its tensors arrive on the CPU."""
    text, tensors = _split(state, None)
    return safetensors.torch.save(tensors | {"state": _as_tensor(text)})


def loads(content: bytes) -> Any:
    tensors = safetensors.torch.load(content)
    return _joined(_as_text(tensors.pop("state")), tensors, None)


def _split(state: object, save_piece: Callable[[Piece], str] | None) -> tuple[str, Tensors]:
    """A tensor that occurs several times is stored once, and is one tensor again when read."""
    tensors: Tensors = {}
    keys: dict[int, tuple[str, object]] = {}  # holding each tensor keeps its id unique
    storages: set[int] = set()

    def set_aside(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Piece):
            return {"$piece": save_piece(value)} if save_piece and value.name else value.make()
        key = str(len(tensors))
        if isinstance(value, np.ndarray):
            tensors[key] = torch.from_numpy(value.copy())
            return {"$array": key}
        if not isinstance(value, torch.Tensor):
            raise UsageError(f"A {type(value).__name__} cannot be stored: {value!r}.")
        if id(value) not in keys:
            storage = value.untyped_storage().data_ptr()  # safetensors refuses to see one twice
            tensors[key] = value.detach().to("cpu", copy=storage in storages).contiguous()
            storages.add(storage)
            keys[id(value)] = key, value
        return {"$tensor": keys[id(value)][0]}

    return json.dumps(state, default=set_aside), tensors


def _joined(text: str, tensors: Tensors, read_piece: Callable[[str], object] | None) -> Any:
    def restore(value: dict[str, Any]) -> object:
        if "$array" in value:
            return tensors[value["$array"]].numpy()
        if read_piece and "$piece" in value:
            return read_piece(value["$piece"])
        return tensors[value["$tensor"]] if "$tensor" in value else value

    level = [state := json.loads(text, object_hook=restore)]
    for _ in range(MAX_DEPTH):
        children = (node.values() if type(node) is dict else node for node in level)
        if not (level := [c for values in children for c in values if type(c) in (dict, list)]):
            return state
    raise ValueError(f"it nests more than {MAX_DEPTH} levels deep")


def _as_tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)


def _as_text(tensor: torch.Tensor) -> str:
    if tensor.nbytes > MAX_TEXT:
        raise ValueError(f"it has more than {MAX_TEXT:,} bytes besides its tensors")
    return tensor.numpy().tobytes().decode()


def refuse_newer(version: int, path: PathLike) -> None:
    if version > FORMAT:
        raise UsageError(
            f"{path} has format {version}, from a newer agilerl; this release reads formats up "
            f"to {FORMAT}. Upgrade agilerl to open it."
        )


def _crc32(text: str, tensors: Mapping[str, torch.Tensor]) -> str:
    total = zlib.crc32(text.encode())
    for key, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, total)
    return str(total)
