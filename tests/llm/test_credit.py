"""Who gets the credit in LLMPPO and LLMREINFORCE: by hand, then against plain autograd."""

import copy

import numpy as np
import pytest
import torch

import agilerl
import language
from agilerl.algorithms import GRPO, LLMPPO, LLMREINFORCE
from agilerl_llm import losses
from language import agent, shaken
from updates import assert_learns_as, logprobs

IDS = torch.arange(6, 26).view(2, 1, 10)
MASKS = torch.tensor([[[0, 1, 1, 0, 1, 0, 0, 1, 1]], [[1, 0, 1, 1, 0, 0, 1, 0, 0]]]).bool()
LENGTHS = torch.tensor([2, 1, 2, 1, 2, 1])
"""Of the turns: three in each episode."""
BATCH = IDS, MASKS, torch.tensor([[[0.0, 0, 1]], [[0, 5, 0]]])


def whitened(values):
    values = torch.as_tensor(values).float()
    return (values - values.mean()) / (values.std() + 1e-4)


def policy_loss(model, advantages):
    logp = torch.cat([logprobs(model, IDS[i, 0], MASKS[i, 0]) for i in (0, 1)])
    return -((logp - logp.detach()).exp() * advantages).mean()


def test_generalised_advantages():
    rewards, values = np.array([1.0, 0, 2]), np.array([0.5, 1, 1.5])
    # The errors are 1 + 0.5 - 0.5 = 1, 0 + 0.75 - 1 = -0.25 and 2 - 1.5 = 0.5.
    found = losses.generalised_advantages(rewards, values, np.full(3, 0.5), 0.5)
    assert found.tolist() == [0.96875, -0.125, 0.5]


@pytest.mark.parametrize(
    ("gamma", "returns"), [(1, [1, 1, 1, 5, 5, 0]), (0.5, [0.25, 0.5, 1, 2.5, 5, 0])]
)
@pytest.mark.parametrize("algorithm", [LLMREINFORCE, LLMPPO])
def test_a_turn_gets_the_return_from_there_to_its_episodes_end(algorithm, gamma, returns):
    options = {"gae_lambda": 1, "vf_coef": 0} if algorithm is LLMPPO else {}  # values start at 0
    member = shaken(agent(algorithm, gamma=gamma, **options))
    advantages = whitened(returns).repeat_interleave(LENGTHS)
    assert_learns_as(member, BATCH, [None], lambda model, _: policy_loss(model, advantages))


def test_grpo_gives_every_turn_the_episodes_advantage():
    batch = IDS.view(1, 2, 10), MASKS.view(1, 2, 9), BATCH[2].view(1, 2, 3)
    advantages = whitened([1, 5]).repeat_interleave(torch.tensor([5, 4]))
    member = shaken(agent(GRPO, loss_type="dapo"))
    assert_learns_as(member, batch, [None], lambda model, _: policy_loss(model, advantages))


@pytest.mark.parametrize("granularity", ["turn", "token"])
def test_ppo_follows_the_formula(granularity):
    options = {"gamma": 0.9, "gae_lambda": 0.8, "vf_coef": 0.7, "lr_critic": 0.05}
    member = shaken(agent(LLMPPO, advantage_granularity=granularity, **options))
    member.learn(BATCH)  # so that there are values
    member.save_checkpoint("saved", weights_only=True)
    member = agilerl.load("saved", model=language.model())
    head = copy.deepcopy(member.networks()["critic"])
    ends = LENGTHS.cumsum(0) - 1
    decisions = ends + 1 - LENGTHS if granularity == "turn" else torch.arange(9)

    def values_of(model):
        features = model(input_ids=IDS[:, 0], output_hidden_states=True).hidden_states[-1]
        return head(features[:, :-1][MASKS[:, 0]])[0][decisions, 0]

    rewards, discounts = torch.zeros(9), torch.ones(9)
    rewards[ends], discounts[ends] = BATCH[2].flatten() / 5, torch.tensor([0.9, 0.9, 0] * 2)
    if granularity == "turn":
        rewards, discounts = rewards[ends], discounts[ends]
    values, advantages, later = values_of(member.actor).detach(), [], (0, 0)
    assert values.std() > 0.01
    for reward, discount, value in zip(
        *(x.flip(0) for x in (rewards, discounts, values)), strict=True
    ):
        later = value, reward + discount * (later[0] + 0.8 * later[1]) - value
        advantages.insert(0, later[1])
    targets = torch.stack(advantages) + values
    advantages = whitened(advantages).repeat_interleave(LENGTHS if granularity == "turn" else 1)

    def loss_of(model, _):
        error = (values_of(model) - targets).square().mean() / 2
        return policy_loss(model, advantages) + 0.7 * error

    assert_learns_as(member, BATCH, [None], loss_of)
    pairs = zip(member.networks()["critic"].parameters(), head.parameters(), strict=True)
    for after, before in pairs:  # Adam's first step is as long as its rate
        moved = before.grad.abs() > 1e-5
        assert torch.allclose((before - after)[moved], 0.05 * before.grad.sign()[moved], atol=1e-3)


def test_ppo_does_not_depend_on_the_scale_of_rewards():
    def losses(scale):
        member = shaken(agent(LLMPPO))
        rewards = [BATCH[2] * scale * growth for growth in (1, 3, 2)]
        return [member.learn((IDS, MASKS, own))["value_loss"] for own in rewards]

    assert losses(1000) == pytest.approx(losses(0.01), rel=1e-3)


def test_a_single_reward_is_the_last_turns():
    one, other = (shaken(agent(LLMREINFORCE, gamma=0.5)) for _ in range(2))
    by_turn = torch.tensor([[[0.0, 0, 1]], [[0, 0, 5]]])
    assert one.learn((IDS, MASKS, by_turn.sum(2))) == other.learn((IDS, MASKS, by_turn))


@pytest.mark.parametrize("rewards", [torch.ones(2, 1, 2), torch.ones(2, 1, 4)])
def test_rewards_must_match_the_turns(rewards):
    with pytest.raises(ValueError, match="3 turns"):
        agent(LLMREINFORCE).learn((IDS, MASKS, rewards))


def test_lr_actor_is_lr():
    member = LLMPPO(actor_network=language.model(), lr_actor=0.5)
    assert member.lr == member.learn(BATCH)["lr"] == 0.5
    with pytest.raises(ValueError, match="one hyperparameter"):
        agent(LLMPPO, lr_actor=0.5, lr=0.1)
