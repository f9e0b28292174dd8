"""The Ray that a run uses: the caller's own, a cluster's, or one for the length of the run."""

import contextlib
import logging
import math
import os
import shutil
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from unittest import mock

from agilerl.errors import UsageError
from agilerl.limits import cores
from agilerl.plugins.extras import import_extra
from agilerl.runs.manifest import Training

_log = logging.getLogger("agilerl")
LOCAL = "local"
_PATIENCE = 600.0
_UV = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_HOMES = ("HOME", "USERPROFILE")


class Cluster:
    """Connects to Ray, and decides how many workers there are and what each one gets."""

    def __init__(self, training: Training, folder: str | None) -> None:
        self.ray = ray = import_extra("ray", "Training on workers", "ray")
        self.variables: dict[str, str] = {}
        """For the environment of a worker."""
        local = (training.ray or LOCAL) == LOCAL and not ray.is_initialized()
        wanted = training.workers or min(training.pop_size, cores())
        cpus = training.worker_cpus or (max(1, cores() // wanted) if local else 1)
        with contextlib.ExitStack() as undo:
            if local:
                home = undo.enter_context(tempfile.TemporaryDirectory(prefix="agilerl-ray-"))
                self.variables = {name: os.environ[name] for name in _HOMES if name in os.environ}
                with on_loopback(Path(home)):
                    self._start(undo, address=LOCAL, num_cpus=wanted * cpus)
            elif not ray.is_initialized():
                modules = _user_modules(folder) or None  # Ray fails on an empty list
                self._start(undo, address=training.ray, runtime_env={"py_modules": modules})
            elif training.ray not in (None, "auto", used := ray.get_runtime_context().gcs_address):
                _log.warning(
                    "Ray is already initialised at %s, so %s is not used.", used, training.ray
                )
            if local and training.device == "cuda" and "GPU" not in ray.cluster_resources():
                raise UsageError("The device cuda was asked for, but Ray sees no GPU here.")
            self.close = undo.pop_all().close
        self.workers, gpus = _shares(training, ray.cluster_resources(), cpus)
        self.resources: dict[str, float] = {"num_cpus": cpus, "num_gpus": gpus}
        self.patience = training.worker_timeout or _PATIENCE
        if not gpus:  # Ray leaves all of a node's visible to a worker that was given none
            self.variables["CUDA_VISIBLE_DEVICES"] = ""

    def on_this_node(self) -> object:
        """A scheduling strategy for an actor."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        return NodeAffinitySchedulingStrategy(self.ray.get_runtime_context().get_node_id(), True)

    def _start(self, undo: contextlib.ExitStack, **options: object) -> None:
        from ray._private import ray_constants

        # Under `uv run`, Ray would upload the working folder, runs and all, and install anew.
        if _UV not in os.environ:
            undo.enter_context(mock.patch.object(ray_constants, _UV, False, create=True))
        if options["address"] == LOCAL:
            options |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        handler = signal.getsignal(signal.SIGTERM)
        undo.callback(self.ray.shutdown)
        try:
            self.ray.init(**options, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise UsageError(f"Cannot use Ray at {options['address']!r}: {error}") from error
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)  # Ray has put in its own


def _shares(training: Training, offered: Mapping[str, float], cpus: int) -> tuple[int, float]:
    """The number of workers, and each one's GPUs. A cluster that offers none is taken to grow."""
    fitting = int(offered.get("CPU", 0)) // cpus or training.pop_size
    workers = training.workers or min(training.pop_size, fitting)
    if training.worker_gpus is not None:
        return workers, training.worker_gpus
    if not (gpus := offered.get("GPU", 0)) or training.device == "cpu":
        return workers, float(training.device == "cuda")
    return workers, math.floor(1e4 / math.ceil(workers / gpus)) / 1e4  # Ray's precision


@contextlib.contextmanager
def on_loopback(home: Path) -> Iterator[None]:
    """A Ray that starts within this contacts no other address. `home` stands in for the user's.

    Even with usage statistics off, Ray asks the clouds' metadata services where it runs, unless it
    finds a launcher's file in the home folder. And it takes 127.0.0.1 to mean the outer address,
    unless clusters are switched off.
    """
    from ray._private import ray_constants

    original, copied = Path(os.path.expanduser("~/.ray")), home / ".ray"  # noqa: PTH111, for its token
    if had_token := (original / "auth_token").exists():
        shutil.copytree(original, copied)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = dict.fromkeys(_HOMES, str(home)) | {
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_niceness": "0",  # or any other busy process would starve the workers
    }
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield
    if copied.exists() and not had_token:  # this process will go on using it
        with contextlib.suppress(OSError):
            shutil.copytree(copied, original, dirs_exist_ok=True)


def _user_modules(folder: str | None) -> list[str]:
    """The imported modules that lie in `folder`, in the working folder, or beside the script."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    folders = {Path.cwd(), Path(folder or "").resolve()}
    folders |= {Path(script).resolve().parent} if script else set()
    found = []
    for name, module in list(sys.modules.items()):
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        path = file.parent if file.name == "__init__.py" else file
        if file.suffix == ".py" and path.stem == name and path.resolve().parent in folders:
            found.append(str(path))
    return found
