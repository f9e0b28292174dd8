"""From the dicts that a hand-written off-policy loop learns from, to a team's joint batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agilerl.plugin_api import PLAYERS, Players, UsageError
from agilerl_marl.envs.joint import columns, reached
from agilerl_marl.envs.team import Team
from agilerl_marl.envs.trees import array, missing, without_wrecks
from agilerl_marl.replay import ROLES, Sample, as_rows


def joint_batch(team: Team, experiences: Any) -> Any:
    """What the core's `learn` takes, from a buffer's sample or any tuple of dicts like it."""
    if isinstance(experiences, Sample):
        if experiences.serves(team):
            return experiences.joint
        experiences = experiences.in_order()
    shaped = isinstance(experiences, list | tuple) and len(experiences) == len(ROLES)
    if not shaped or not all(isinstance(field, Mapping) for field in experiences):
        raise UsageError(f"`learn` takes ({', '.join(ROLES)}), each a dict by agent.")
    obs, actions, rewards, next_obs, dones = experiences
    now = team.observe_batch(obs)
    rows, acted = len(now[PLAYERS]), Players.of(now[PLAYERS]).present
    flat = np.full((rows, team.width), np.nan, np.float32)
    for place, (agent, own) in enumerate(zip(team.ids, team.actions, strict=True)):
        if (given := actions.get(agent)) is not None:
            is_flat = (
                not isinstance(given, Mapping | tuple) and array(given).size == rows * own.width
            )
            flat[:, team.entries[place]] = as_rows(given, rows) if is_flat else own.flatten(given)
        acted[:, place] *= ~missing(flat[:, team.entries[place]])
    reward, done = (columns(field, team.ids, rows) for field in (rewards, dones))
    reward, done = np.where((acted == 0) & np.isnan(reward), 0, reward), done != 0
    outcome = Players(reward, done, np.zeros_like(done), ~done)
    return {
        "obs": now,
        "action": np.nan_to_num(flat),
        "reward": reward.mean(1),
        "next_obs": team.observe_batch(without_wrecks(reached(next_obs), dones), None, outcome),
        "done": done.all(1),
    }
