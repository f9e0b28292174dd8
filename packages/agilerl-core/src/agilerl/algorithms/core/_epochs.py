"""Passes over a rollout in shuffled minibatches, for one on-policy member or for many."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from agilerl.components._rollout import Array, Rollout
from agilerl.components._scales import Moments
from agilerl.engine._engine import Engine
from agilerl.envs._nested import leaves_of

_log = logging.getLogger("agilerl")


def learn_from(rollout: Rollout, members: Sequence[Any], engine: Engine) -> None:
    """The engine has begun with these members, and keeps errors if any has a `target_kl`."""
    rates = (np.array([getattr(m, name) for m in members]) for name in ("gamma", "gae_lambda"))
    fields, rows, seen = _targets(rollout, rollout.advantages(*rates), members)
    epochs = [
        member.update_epochs if len(own) else 0 for member, own in zip(members, rows, strict=True)
    ]
    # Unless someone may stop early, all epochs go as one, which makes fuller rounds.
    stride = 1 if any(member.target_kl is not None for member in members) else max(*epochs, 1)
    while any(epochs):
        plans = [
            _minibatches(member, own, min(stride, left))
            for member, own, left in zip(members, rows, epochs, strict=True)
        ]
        divergences = _run(plans, fields, engine, any(m.target_kl is not None for m in members))
        for i, member in enumerate(members):
            too_far = member.target_kl is not None and divergences[i] > member.target_kl
            epochs[i] = 0 if too_far else max(0, epochs[i] - stride)
    # Only now, since the stored log-probabilities rest on the statistics from before.
    for member, observations in zip(members, seen, strict=True):
        member._learner.scales.add(observations=observations)
    engine.catch_up(statistics=True)


def _targets(
    rollout: Rollout, advantages: Array, members: Sequence[Any]
) -> tuple[dict[str, Array], list[Array], list[Moments]]:
    """The loss's fields by flat place, each member's rows of places, and what it observed."""
    fields = {
        name: value.reshape(advantages.size, *value.shape[2:])
        for name, value in rollout.fields.items()
    }
    returns = (advantages + rollout.value).ravel()
    fields["advantage"], fields["target"] = np.zeros((2, advantages.size), np.float32)
    finite = np.isfinite(advantages) & np.isfinite(rollout.fields["log_prob"])
    rows, seen = [], []
    for i, member in enumerate(members):
        usable, learner = (rollout.owner == i) & finite, member._learner
        if not finite[rollout.owner == i].all():
            _log.warning("Steps that hold or lead to NaN or infinity are left out of the rollout.")
        places = np.flatnonzero(usable)
        samples = learner.encoding.samples(leaves_of(fields, "obs"))
        seen.append(
            Moments.of(
                [x.reshape(usable.size, -1)[places].reshape(-1, x.shape[1]) for x in samples]
            )
        )
        rows.append(rollout.sequences(usable, learner.span) if "state" in fields else places)
        if len(places):
            own = advantages.ravel()[places]
            fields["advantage"][places] = (own - own.mean()) / (own.std() or 1)
            learner.scales.add(returns=Moments.of([returns[places, None]]))
            mean, deviation = member._value_scale()
            fields["target"][places] = (returns[places] - mean) / deviation
    return fields, rows, seen


def _minibatches(member: Any, rows: Array, epochs: int) -> Array:
    """[updates, batch, ...] places. An epoch's last batch is filled up from its first."""
    size = member._learner.rows
    shape = -(-len(rows) // size), size
    orders = [np.resize(member.rng.permutation(len(rows)), shape) for _ in range(epochs)]
    return rows[np.concatenate([np.empty((0, size), np.int64), *orders])]


def _run(
    plans: Sequence[Array], fields: Mapping[str, Array], engine: Engine, measure: bool
) -> Array:
    """Take the planned updates. With `measure`, returns each member's mean error over them."""
    means, device = np.zeros(len(plans)), engine.device
    harmless = np.concatenate([plan.ravel() for plan in plans]).max()  # fills rows of no weight
    for first in range(0, max(map(len, plans)), engine.turns):
        parts = [plan[first : first + engine.turns] for plan in plans]
        counts = [len(part) for part in parts]
        places = np.full((max(counts), len(plans), engine.batch_size, *plans[0].shape[2:]), -1)
        for i, part in enumerate(parts):
            places[: len(part), i, : part.shape[1]] = part
        real, places = places >= 0, np.where(places >= 0, places, harmless)
        batches = {
            name: value.take(places[..., 0] if name == "state" else places, axis=0)
            for name, value in fields.items()
        }
        batches |= {"real": real} if "state" in fields else {}
        engine.update({k: torch.from_numpy(v).to(device) for k, v in batches.items()}, counts)
        for i, errors in enumerate(engine.errors() if measure else ()):
            own = errors[len(errors) - counts[i] :, : plans[i].shape[1]]
            means[i] += own.sum() / max(1, len(plans[i]) * plans[i].shape[1])
    return means
