"""The shapes of a bandit's contexts, masks and batches, and the checks of what users give."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from agilerl.plugin_api import UsageError

Array = NDArray[Any]
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Form:
    """A network reads rows. Either each arm has a row, or all have one `shared` row and an output.

    Arms count from 0 here, wherever the action space starts.
    """

    def __init__(self, observation_space: Any, action_space: Any, shared: bool) -> None:
        if not isinstance(action_space, spaces.Discrete):
            raise UsageError(f"A bandit's arms are a Discrete action space, not {action_space}.")
        if not isinstance(observation_space, _ARRAY_SPACES):
            raise UsageError(
                f"A bandit's context is one array, not {observation_space}. Gymnasium's "
                "FlattenObservation and spaces.flatten make one."
            )
        self.spaces, self.shared = (observation_space, action_space), shared
        self.arms, self.first = int(action_space.n), int(action_space.start)
        self.names = ("obs", "reward", "action")[: 2 + shared]
        """The columns of a batch."""
        self.outputs = self.arms if shared else 1
        self.shape = tuple(observation_space.shape or ())
        counted = isinstance(observation_space, spaces.Discrete | spaces.MultiDiscrete)
        self._dtype = np.dtype(np.int64 if counted else np.float32)
        self._dtype = np.dtype(np.uint8) if observation_space.dtype == np.uint8 else self._dtype
        self.example = np.zeros((1, *self.shape), self._dtype)
        self.example += np.asarray(getattr(observation_space, "start", 0), self._dtype)

    def check_fits(self, task: "Form") -> None:
        ours, theirs = ((f.shape, f.arms, f.first, f.shared) for f in (self, task))
        if ours != theirs:
            raise UsageError(f"The agent takes {self}, but the task gives {task}.")

    def __str__(self) -> str:
        kind = "one shared context" if self.shared else "a context each"
        return f"{self.spaces[1]} arms with {kind} of shape {self.shape}"

    def place(self, arm: int) -> tuple[int, int]:
        """An arm's row, and its output."""
        return (0, arm) if self.shared else (arm, 0)

    def rows(self, context: Any) -> Array:
        rows = _array("A context", context, self._dtype)
        wanted = self.shape if self.shared else (self.arms, *self.shape)
        if rows.shape != wanted and not (self.shared and rows.shape == (1, *wanted)):
            hint = " For one that all arms share, build the agent with shared_context=True."
            hint *= rows.shape == self.shape
            raise UsageError(f"Expected a context of shape {wanted}, not {rows.shape}.{hint}")
        return rows.reshape(-1, *self.shape)

    def mask(self, given: Any) -> Array:
        if given is None:
            return np.ones(self.arms, bool)
        mask = _array("action_mask", given, np.dtype(float))
        if mask.shape not in ((self.arms,), (1, self.arms)) or ((mask != 0) & (mask != 1)).any():
            raise UsageError(f"action_mask needs a 0 or 1 for each of {self.arms} arms: {given!r}.")
        if not mask.any():
            raise UsageError("action_mask leaves no legal arm. A 1 marks a legal one.")
        return mask.ravel() > 0

    def columns(
        self, contexts: Sequence[Array], arms: Sequence[int], rewards: Sequence[float]
    ) -> dict[str, Array]:
        """Pulls, as a history or a replay holds them."""
        pulled = [rows[self.place(arm)[0]] for rows, arm in zip(contexts, arms, strict=True)]
        columns = {"obs": np.array(pulled), "reward": np.array(rewards, np.float32)}
        return columns | ({"action": np.array(arms, np.int64)} if self.shared else {})

    def batch(self, given: Mapping[str, Any]) -> dict[str, Array]:
        """The same columns from a user's batch."""
        if not hasattr(given, "keys") or not set(self.names) <= set(given.keys()):
            raise UsageError(f"A batch is a mapping with {', '.join(self.names)}.")
        batch = {"reward": _array("reward", given["reward"], np.dtype(np.float32)).ravel()}
        count, obs = len(batch["reward"]), _array("obs", given["obs"], self._dtype)
        if not count or obs.size != count * self.example.size:
            raise UsageError(
                f"For {count} rewards, obs must hold as many pulled arms' contexts of shape "
                f"{self.shape}, but has shape {obs.shape}."
            )
        if self.shared:
            arms = _array("action", given["action"], np.dtype(float)).ravel() - self.first
            if len(arms) != count or not np.isin(arms, np.arange(self.arms)).all():
                raise UsageError(f"action must hold {count} arms of {self.spaces[1]}.")
            batch["action"] = arms.astype(np.int64)
        return batch | {"obs": obs.reshape(count, *self.shape)}


def _array(name: str, given: Any, dtype: np.dtype[Any]) -> Array:
    """A copy, since an environment may write its next context over the last."""
    try:
        with np.errstate(over="ignore"):
            host = given.numpy(force=True) if isinstance(given, torch.Tensor) else given
            values = np.array(host, dtype)
            if dtype.kind != "f" and (values != host).any():
                raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{name} must be an array of {dtype}, not {given!r:.200}.") from None
    if not np.isfinite(values).all():
        raise UsageError(f"{name} holds NaN or infinity. Fill in what is missing.")
    return values
