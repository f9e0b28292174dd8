"""Joint observations, and the views of them that a group's networks read."""

import numpy as np
import torch
from gymnasium import spaces

from agilerl_marl.algorithms.groups import central_view, make_groups, side_by_side
from agilerl_marl.envs.spaces import map_leaves
from agilerl_marl.envs.team import JointObservation, TeamSpec

ONE = spaces.Box(-9, 9, (1,))
TEAM = TeamSpec([ONE] * 3, [spaces.Discrete(2), ONE, spaces.Discrete(2)], ["a_0", "b", "a_1"])
OBSERVATIONS = {"a_0": [[1.0], [2.0]], "b": [[3.0], [np.nan]], "a_1": [[5.0], [6.0]]}


def test_a_joint_observation_holds_presence_masks_and_forced_actions():
    infos = {"a_0": {"action_mask": [[0, 1], [1, 1]]}, "b": {"env_defined_actions": [7, None]}}
    joint = TEAM.observe_batch(OBSERVATIONS, infos)
    assert joint.agents["b"].tolist() == [[3], [0]]
    assert joint.players.present.tolist() == [[1, 1, 1], [1, 0, 1]]
    allowed, forced = joint.limits.tolist()
    assert allowed == [[0, 1, 7, 1, 1], [1, 1, 1, 1, 1]]
    assert forced == [[0, 0, 1, 0, 0], [0, 0, 0, 0, 0]]
    actions = TEAM.legal_actions(np.array([[1, 0, -2, 0, 1]] * 2, float), joint)
    assert [action.ravel().tolist() for action in actions.values()] == [[1, 0], [7, -2], [1, 1]]


def test_a_groups_rows_are_its_agents_batches_one_after_the_other():
    joint = JointObservation(map_leaves(torch.tensor, TEAM.observe_batch(OBSERVATIONS)))
    groups = make_groups(TEAM, share=True, identify=False)
    rows = [group.observations(joint) for group in groups]
    assert [x.ravel().tolist() for x in rows] == [[1, 2, 5, 6], [3, 0]]
    assert side_by_side(groups, rows).tolist() == [[1, 3, 5], [2, 0, 6]]
    by_agent = torch.tensor([[10, 20, 30], [11, 21, 31]])
    assert groups[0].rows(by_agent).tolist() == [10, 11, 30, 31]
    seen = central_view(joint, torch.tensor([[1, 1, 0], [0, 1, 1]]))
    assert [x.ravel().tolist() for x in seen.values()] == [[1, 0], [3, 0], [0, 6]]
