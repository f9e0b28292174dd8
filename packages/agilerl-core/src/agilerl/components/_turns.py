"""n-step windows for several players, who may leave, join or skip turns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from agilerl.components._columns import Indices, take
from agilerl.components._links import Links
from agilerl.envs._players import PATH, Players

COLUMN = f"obs{PATH}"
_LONGEST = 1000


def walk_players(
    columns: Mapping[str, Tensor], links: Links, first: Indices, n_step: Any, gamma: Any
) -> tuple[Indices, Any, Any]:
    """The last place of each window, and its reward and discount by player.

    A window grows beyond `n_step` until those who acted at its start are all back or terminated,
    since a value is learned only where a player acts. It stops where anyone is truncated.
    """

    def after(places: Indices) -> Players:
        (leaf,) = links.next_obs(columns, places, f"next_{COLUMN}").values()
        return Players.of(leaf.numpy(force=True))

    acted = Players.of(take(columns[COLUMN], first).numpy(force=True)).acting
    last, now, gamma = first, after(first), gamma[..., None]
    reward, discount = now.reward, gamma * (1 - now.terminated)
    anyone = np.ones(acted.shape[-1], np.float32)  # a product is far quicker than a short `any`
    for length in range(1, _LONGEST):
        following = links.successor.take(last)
        awaited = (acted * discount * (1 - now.present)) @ anyone > 0
        goes_on = (following >= 0) & ((length < n_step) | awaited) & (now.truncated @ anyone == 0)
        if not goes_on.any():
            break
        last, on = np.where(goes_on, following, last), goes_on[..., None]
        now = after(last)
        reward = reward + discount * on * now.reward
        discount = np.where(on, discount * gamma * (1 - now.terminated), discount)
    return last, reward, discount
