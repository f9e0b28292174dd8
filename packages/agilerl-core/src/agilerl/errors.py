"""The errors that a user can fix, and the checks that raise them."""

import difflib
import math
import numbers
import re
from collections.abc import Iterable
from typing import Any

_OTHER_LIBRARIES = {
    foreign: ours
    for ours, names in {
        "lr lr_actor": "learning_rate learningrate step_size",
        "lr_actor lr": "actor_lr policy_lr actor_learning_rate",
        "lr_critic lr": "critic_lr q_lr critic_learning_rate",
        "gamma": "discount discount_factor discounting",
        "gae_lambda": "lam lambda",
        "clip_coef": "clip_range clip_param clip_ratio clip_eps",
        "ent_coef": "entropy_coef entropy_coeff entropy_cost",
        "vf_coef": "value_coef value_loss_coef vf_loss_coeff",
        "update_epochs": "n_epochs num_epochs ppo_epochs num_sgd_iter",
        "batch_size": "minibatch_size mini_batch_size",
        "learn_step": "train_freq train_frequency rollout_length",
        "max_grad_norm": "grad_clip",
        "tau": "polyak target_update_interval",
        "policy_freq": "policy_delay",
        "eps_start": "exploration_initial_eps",
        "eps_end": "exploration_final_eps",
        "eps_decay": "exploration_fraction",
        "steps": "total_timesteps timesteps",
        "max_size": "buffer_size capacity",
        "num_envs": "n_envs",
        "learning_delay random_steps": "learning_starts",
    }.items()
    for foreign in names.split()
}
"""What other libraries call our settings, where the spelling would lead astray."""


class UsageError(ValueError):
    """Bad input. The message names the cause; the command line prints it and exits with 2."""


class NotFoundError(UsageError):
    """A file, dataset, model or package is not on this machine, though its name may be right."""


class MissingPluginError(NotFoundError, ImportError):
    """What was asked for lives in a distribution that is absent or broken."""


class RunError(RuntimeError):
    """A fault of the environment, the disk or a worker. The command line exits with 1."""


class WriteError(RunError, OSError):
    """A file could not be written, and has its old content."""

    @classmethod
    def of(cls, path: object, error: Exception) -> "WriteError":
        cause = getattr(error, "strerror", None) or error
        return cls(f"Cannot write {path}: {cause}. Check the folder and the space on its disk.")


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that `name` is most likely a misspelling of."""
    spellings = {candidate.lower(): candidate for candidate in known}
    for ours in _OTHER_LIBRARIES.get(re.sub(r"[\s-]", "_", str(name).lower()), "").split():
        if ours in spellings:
            return spellings[ours]
    matches = difflib.get_close_matches(str(name).lower(), spellings, n=1, cutoff=cutoff)
    return spellings[matches[0]] if matches else None


def unknown(kind: str, name: object, known: Iterable[str]) -> UsageError:
    known = sorted(set(known))
    match = nearest(str(name), known)
    guess = f" Did you mean {match!r}?" if match else ""
    return UsageError(f"Unknown {kind} {name!r}.{guess} Available: {', '.join(known) or 'none'}.")


def refuse_unknown(kind: str, given: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            raise unknown(kind, name, known)


def refuse_unbuilt(**options: object) -> None:
    """Refuse established options that this release cannot honour."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise UsageError(f"`{name}` is not supported in this release. Leave it out.")


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a finite float within the bounds. Text such as "1e-3" counts as a number."""
    try:
        if isinstance(value, bool):
            raise TypeError
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{name} must be a number, not {value!r}.") from None
    if not math.isfinite(result):
        raise UsageError(f"{name} must be finite, not {value!r}.")
    if result < low:
        raise UsageError(f"{name} must be at least {low:,}, not {value!r}.")
    if result > high:
        raise UsageError(f"{name} must be at most {high:,}, not {value!r}.")
    return result


def integer(name: str, value: object, low: float = 1, high: float = math.inf) -> int:
    """`value` as an int within the bounds. 1e6 and "1e6" count as whole numbers."""
    result = number(name, value, low, high)
    if not result.is_integer():
        raise UsageError(f"{name} must be a whole number, not {value!r}.")
    return int(value) if isinstance(value, numbers.Integral) else int(result)


def truth(name: str, value: object) -> bool:
    """`value` as a bool. "true", "False" and 1 count."""
    if (word := str(value).strip().lower()) not in ("true", "false", "1", "0"):
        raise UsageError(f"{name} must be true or false, not {value!r}.")
    return word in ("true", "1")
