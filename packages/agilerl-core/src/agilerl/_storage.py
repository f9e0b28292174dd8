"""The one file format: safetensors, with the rest of a state as JSON in its header.

Reading a file runs no code from it.
"""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from agilerl._errors import UsageError

FORMAT = 1
PathLike = str | os.PathLike[str]


class DamagedFileError(UsageError):
    """The file is not what was written."""


def write_atomically(path: Path, content: bytes | Callable[[Path], object]) -> None:
    """After a crash at any moment, `path` holds either its old content or all of the new.

    `content` is bytes, or a function that writes a file at the path which it is given.
    """
    # A folder, since safetensors adds a file of its own, which a crash would leave behind.
    # The processes of one launch may all save the same agent.
    folder = path.with_name(f".{path.name}.writing{os.environ.get('RANK', '')}")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        aside = folder / path.name
        aside.touch()
        usual = aside.stat().st_mode
        if isinstance(content, bytes):
            aside.write_bytes(content)
        else:
            content(aside)
        aside.chmod(usual)  # safetensors lets only the owner read
        with aside.open("r+b") as file:
            os.fsync(file.fileno())
        aside.replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def save(path: PathLike, kind: str, state: Mapping[str, Any]) -> None:
    """A tensor that occurs several times is stored once, and is one tensor again when read."""
    tensors: dict[str, torch.Tensor] = {}
    keys: dict[int, str] = {}
    storages: set[int] = set()

    def set_aside(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        key = str(len(tensors))
        if isinstance(value, np.ndarray):
            tensors[key] = torch.from_numpy(value.copy())
            return {"$array": key}
        if not isinstance(value, torch.Tensor):
            raise UsageError(f"A {type(value).__name__} cannot be stored: {value!r}.")
        if keys.setdefault(id(value), key) == key:
            storage = value.untyped_storage().data_ptr()  # safetensors refuses to see one twice
            tensors[key] = value.detach().to("cpu", copy=storage in storages).contiguous()
            storages.add(storage)
        return {"$tensor": keys[id(value)]}

    text = json.dumps(state, default=set_aside)
    header = {"format": str(FORMAT), "kind": kind, "state": text, "crc32": _crc32(text, tensors)}
    write_atomically(Path(path), lambda aside: safetensors.torch.save_file(tensors, aside, header))


def read(path: PathLike, kind: str) -> dict[str, Any]:
    if not Path(path).is_file():
        raise UsageError(f"There is no saved {kind} at {path}.")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            # Cloned, since a tensor that maps the file would change with it.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        version, found, text = int(header["format"]), header["kind"], header["state"]
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise DamagedFileError(
            f"{path} is damaged, or is not an agilerl {kind} ({error})."
        ) from None
    refuse_newer(version, path)
    if header.get("crc32") != _crc32(text, tensors):
        raise DamagedFileError(f"{path} is damaged: its checksum does not match its content.")
    if found != kind:
        raise UsageError(f"{path} holds a saved {found}, not a saved {kind}.")

    def restore(value: dict[str, Any]) -> object:
        if "$array" in value:
            return tensors[value["$array"]].numpy()
        return tensors[value["$tensor"]] if "$tensor" in value else value

    return json.loads(text, object_hook=restore)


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
