"""Reads the manifests of AgileRL 2.8 to 2.58. Our own keys may stand beside theirs, and win."""

import contextlib
import logging
from collections.abc import Mapping

from agilerl.algorithms.hyperparameter import spellings
from agilerl.compat.manifests import control, language, search
from agilerl.compat.manifests.algorithms import add_defaults, translate_name
from agilerl.compat.manifests.draft import Draft
from agilerl.errors import UsageError
from agilerl.plugins.registry import registry

_log = logging.getLogger("agilerl")
API_VERSION = "agilerl.com/v1"
_OF_THEIR_SERVICE = "It is for AgileRL's own service. See docs/scaling.md for workers."
_RAY = """
    env_resource_ratio rollout_batch_size rollout_engines_per_agent weight_sync_backend
    weight_sync_interval rollout_version_stamp eval_max_concurrent_episodes
"""
_LABELS = """
    training.name mutation.name replay_buffer.name environment.version environment.custom
    training.reporting_interval network.has_evolvable_encoder
"""
_CHECKPOINTS = "checkpoint_steps checkpoint_path overwrite_checkpoints checkpoint_optimizer"


def claims(content: Mapping[str, object]) -> bool:
    """Whether it has a key that only they have. Each step of the translation tells its own."""
    draft = Draft({}, is_trial=True)
    with contextlib.suppress(UsageError):  # the translation or our own checks will say so
        draft = Draft(content, is_trial=True)
        if "format" not in draft.content:
            _translate(draft)
    return draft.has_their_keys


def translate(content: Mapping[str, object]) -> dict[str, object]:
    draft = Draft(content)
    _translate(draft)
    _log.info("This manifest is AgileRL's, so what it leaves out has AgileRL's defaults.")
    for reason, paths in draft.needless.items():
        _log.info("Not needed, since %s: %s.", reason, ", ".join(paths))
    return draft.content


def _translate(draft: Draft) -> None:
    if (version := draft.take("apiversion", "api_version")) not in (None, API_VERSION):
        raise UsageError(f"apiVersion must be {API_VERSION}, not {version!r}.")
    search.translate(draft)
    translate_name(draft)
    kind = draft.take("environment.env_type")
    draft.drop("they are labels", *_LABELS.split())
    draft.drop(
        "the run folder has a whole checkpoint after each generation",
        *(f"training.{key}" for key in _CHECKPOINTS.split()),
    )
    draft.refuse(_OF_THEIR_SERVICE, *(f"training.{key}" for key in _RAY.split()))
    draft.only("training.rollout_mode", ["colocated"], _OF_THEIR_SERVICE)
    draft.only("training.training_gpus_per_agent", [1], "Give --accelerate to use several.")
    draft.move("training.metrics_interval", "training.evo_steps")
    draft.move("training.max_wall_seconds", "training.seconds")
    if (name := draft.get("algorithm.name")) is None:
        raise UsageError("algorithm.name is required.")
    entry = registry().find("algorithm", str(name))
    draft.hyperparameters = spellings(registry().load("algorithm", entry.name))
    add_defaults(draft, entry.name)
    if entry.task_loader == "language":
        language.translate(draft, entry, kind)
    else:
        control.translate(draft, entry)
