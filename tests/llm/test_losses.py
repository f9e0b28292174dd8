"""Losses and gradients against numbers worked out by hand, then agents against plain autograd."""

import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid

import language
from agilerl.algorithms import CISPO, DPO, GRPO, GSPO, SFT
from agilerl.utils.algo_utils import CosineLRScheduleConfig
from agilerl_llm import losses
from language import END, agent, experience, gym, shaken
from support import assert_same
from updates import assert_learns_as, logprobs

LN2 = math.log(2)


def policy_loss(name, ratios, advantages, clip):
    """The loss and its gradient where every logp is -1, and a completion may have 4 tokens."""
    lengths = torch.tensor([len(row) for row in ratios])
    mask = torch.arange(lengths.max()) < lengths[:, None]
    logp = (-1.0 * mask).requires_grad_()
    old = logp.detach().masked_scatter(
        mask, -1 - torch.tensor(np.concatenate(ratios)).float().log()
    )
    loss = losses.POLICY_LOSSES[name]
    tokens = loss.tokens(logp, old, torch.tensor(advantages)[:, None], mask, clip)
    total = (tokens * mask).sum(1) @ loss.weights(lengths, 4)
    total.backward()
    return total.item(), logp.grad[mask].tolist()


# Ratios 1.5, 0.5, 1.1 at A = 2, and 1.5, 0.5 at A = -1. Where c(r) is not clipped, its slope is rA.
# Within 0.8 to 1.2, c = 2.4 (clipped), 1, 2.2, which is 5.6; and -1.5, -0.8 (clipped), or -2.3.
@pytest.mark.parametrize(
    ("name", "high", "loss", "gradient"),
    [
        ("grpo", 1.2, -(5.6 / 3 - 2.3 / 2) / 2, [0, -1 / 6, -2.2 / 6, 1.5 / 4, 0]),
        ("dr_grpo", 1.2, -3.3 / (2 * 4), [0, -1 / 8, -2.2 / 8, 1.5 / 8, 0]),
        # The first c becomes 2.56.
        ("dapo", 1.28, -3.46 / 5, [0, -1 / 5, -2.2 / 5, 1.5 / 5, 0]),
        # min(r, 1.2) A = 2.4, 1, 2.2, -1.2, -0.5, which is 3.9, and each logp is -1.
        ("cispo", 1.2, 3.9 / 5, [-2.4 / 5, -1 / 5, -2.2 / 5, 1.2 / 5, 0.5 / 5]),
    ],
)
def test_token_losses_clip_on_both_sides(name, high, loss, gradient):
    found = policy_loss(name, [[1.5, 0.5, 1.1], [1.5, 0.5]], [2.0, -1.0], (0.8, high))
    assert found == (pytest.approx(loss, abs=1e-6), pytest.approx(gradient, abs=1e-6))


def test_gspo_clips_the_geometric_mean_of_a_completion():
    # The means are 2, 0.5, 2 and 0.5, so c = 1.2 (clipped), 0.5, -2 and -0.8 (clipped).
    ratios = [[4.0, 1.0], [0.25, 0.5, 1.0], [8.0, 0.5], [0.5]]
    loss, gradient = policy_loss("gspo", ratios, [1.0, 1.0, -1.0, -1.0], (0.8, 1.2))
    assert loss == pytest.approx(1.1 / 4)
    assert gradient == pytest.approx([0, 0, *[-0.5 / 4 / 3] * 3, *[2 / 4 / 2] * 2, 0])


def test_the_kl_term_and_its_slope():
    logp = torch.tensor([0.25, 0.5, 0.5]).log().requires_grad_()
    kl = losses.kl(logp, torch.tensor([0.5, 0.25, 0.5]).log())  # exp(d) = 2, 0.5, 1
    kl.sum().backward()
    assert kl.tolist() == pytest.approx([1 - LN2, LN2 - 0.5, 0])  # exp(d) - d - 1
    assert logp.grad.tolist() == pytest.approx([-1, 0.5, 0])  # 1 - exp(d)


def test_kl_shaping_favours_the_tokens_that_strayed_least():
    kl, mask = torch.tensor([[1.0, 3, 9], [2, 2, 5]]), torch.tensor([[1, 1, 0], [1, 1, 1]]).bool()
    assert losses.below_the_mean(kl, mask)[mask].tolist() == [1, -1, 1, 1, -2]


def test_kl_shaping_takes_the_term_out_of_the_loss():
    def metrics(**options):
        learner = shaken(agent(GRPO, beta=100.0, loss_type="dapo", batch_size=999, **options))
        ids, masks, rewards = experience(learner, gym(GRPO))
        return learner.learn((ids, masks, torch.zeros_like(torch.as_tensor(rewards))))

    usual, shaped = metrics(), metrics(use_kl_advantage_shaping=True)
    assert usual["loss"] == pytest.approx(100 * usual["kl"], rel=1e-3)
    assert abs(shaped["loss"]) < 1e-3 * usual["loss"]  # a completion's bonuses sum to zero
    assert shaped["grad_norm"] > 0


@pytest.mark.parametrize(("norm", "expected"), [("auto", 0.5**0.5), ("mean_only", 2)])
def test_adv_norm_says_whether_the_deviation_divides(norm, expected):
    sample = SimpleNamespace(scored=[0])
    batch = SimpleNamespace(returns=torch.tensor([[1.0, 5]]), unscored=None, samples=[sample] * 2)
    found = agent(GRPO, adv_norm=norm).advantages(batch).per_token
    assert np.concatenate(found) == pytest.approx([-expected, expected], rel=1e-3)


def test_dpo_and_its_slope():
    # The chosen response is 3 times as likely as it was, the other a third: the margin is ln 9.
    logp = torch.tensor([[0.6, 0.5], [0.1, 1]]).log().requires_grad_()
    gains = (logp - torch.tensor([[0.4, 0.25], [0.3, 1]]).log()).sum(1)
    loss = losses.dpo(losses.margins(gains), 0.5)
    loss.backward()
    assert loss.item() == pytest.approx(-math.log(0.75))  # sigmoid(ln 3) = 3 / 4
    assert logp.grad[:, 0].tolist() == pytest.approx([-0.125, 0.125])  # 0.5 (1 - 3 / 4)


def test_advantages_are_relative_to_their_group():
    rewards = torch.tensor([[1, 3, 5], [0.1, 0.1, 0.1], [1e9, 1e9, 1e9 + 3]], dtype=torch.float64)
    centred = torch.tensor([[-2.0, 0, 2], [0, 0, 0], [-1, -1, 2]])
    assert_same(losses.group_advantages(rewards, scaled=False), centred)
    deviations = torch.tensor([[2], [1], [3**0.5]])
    assert_same(losses.group_advantages(rewards, True), centred / deviations, rtol=1e-4)


def responses(batch, prefix=""):
    parts = batch[f"{prefix}input_ids"], batch[f"{prefix}attention_mask"], batch["prompt_lengths"]
    return [
        (ids, mask[1:].bool() & (torch.arange(1, len(ids)) >= length))
        for ids, mask, length in zip(*parts, strict=True)
    ]


@pytest.mark.parametrize(
    ("algorithm", "own_rollout", "options"),
    [
        (GRPO, False, {"batch_size": 12, "update_epochs": 1}),
        (GRPO, True, {"beta": 0.3, "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.3}),
        (GRPO, False, {"beta": 0.3, "batch_size": 5, "micro_batch_size_per_gpu": 2}),
        (GRPO, True, {"loss_type": "dr_grpo", "batch_size": 3, "clip_high": 0.05}),
        (GRPO, True, {"loss_type": "dapo", "beta": 0.1, "share_prompts": False}),
        (GRPO, False, {"loss_type": "dapo", "update_epochs": 1, "batch_size": 4}),
        (GSPO, True, {"clip_coef": 0.05, "beta": 0.1}),
        (CISPO, False, {"clip_coef": 0.1}),
    ],
)
def test_policy_agents_follow_the_formulas(algorithm, own_rollout, options):
    usual = {"group_size": 3, "batch_size": 6, "update_epochs": 2, "lr": 3e-3, "max_grad_norm": 0.5}
    member = agent(algorithm, **usual | options)
    # Either it has left its reference and samples for itself, or it is new and is handed samples.
    sampler = shaken(member) if own_rollout else member.clone(1)
    ids, masks = sampler.get_action(gym(algorithm).reset())
    for mask in masks:  # ragged, whatever was sampled
        mask[1, -4:] = False
        mask[1, int(mask[0].int().argmax())] = True
    rewards = torch.tensor([[1, 0, 0.25], [2, 2, 2], [0, 3, 1], [0, 1, 2]])
    sequences = list(zip(*([row for g in part for row in g] for part in (ids, masks)), strict=True))
    name, temperature = member.loss_type, member.temperature
    advantages = rewards - rewards.mean(1, keepdim=True)
    if name != "dr_grpo":
        advantages /= rewards.std(1, keepdim=True) + 1e-4
    advantages = advantages.flatten()
    with torch.no_grad():
        old, reference = (
            [logprobs(model, *sequence, temperature) for sequence in sequences]
            for model in (member.actor, language.model())
        )
    low = 1 - member.clip_coef
    high = 1 + options.get("clip_high", 0.28 if name == "dapo" else member.clip_coef)

    def loss_of(model, rows):
        total, count = 0, sum(len(old[i]) for i in rows)
        for i in rows:
            logp, advantage = logprobs(model, *sequences[i], temperature), advantages[i]
            ratio = ((logp - old[i]).mean() if name == "gspo" else logp - old[i]).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage)
            if name == "cispo":
                gain = ratio.clamp(max=high).detach() * advantage * logp
            d = reference[i] - logp
            divisor = {"dr_grpo": len(rows) * 6, "dapo": count, "cispo": count}
            tokens = member.beta * (d.exp() - d - 1) - gain
            total += tokens.sum() / divisor.get(name, len(rows) * len(logp))
        return total

    order = np.arange(12).reshape(4, 3)
    epochs = [order, copy.deepcopy(member.rng).permutation(order)][: member.update_epochs]
    size = member.batch_size
    minibatches = [e.ravel()[start : start + size] for e in epochs for start in range(0, 12, size)]
    minibatches = [rows for rows in minibatches if member.beta or advantages[rows].any()]
    assert_learns_as(member, (ids, masks, rewards), minibatches, loss_of)


@pytest.mark.parametrize(("nll_alpha", "size"), [(0.0, 0.0), (0.0, 0.05), (0.7, 0.05)])
def test_dpo_follows_the_formula(nll_alpha, size):
    member = shaken(agent(DPO, beta=0.3, nll_alpha=nll_alpha, batch_size=3, lr=3e-3), size=size)
    batch = gym(DPO, data_batch_size_per_gpu=5).reset()
    sides = responses(batch, "chosen_"), responses(batch, "rejected_")

    def loss_of(model, rows):
        def gain(side):
            with torch.no_grad():
                before = torch.stack([logprobs(language.model(), *side[i]).sum() for i in rows])
            return torch.stack([logprobs(model, *side[i]).sum() for i in rows]) - before

        nll = -torch.cat([logprobs(model, *sides[0][i]) for i in rows]).mean()
        return -logsigmoid(0.3 * (gain(sides[0]) - gain(sides[1]))).mean() + nll_alpha * nll

    measured = member.learn(batch, training=False)["loss"]
    assert measured == pytest.approx(loss_of(member.actor, range(5)).item(), rel=1e-4)
    assert_learns_as(member, batch, [range(3), range(3, 5)], loss_of)


def test_sft_follows_the_loss_of_transformers_and_adam_for_many_steps():
    member, batch = shaken(agent(SFT, update_epochs=12, lr=3e-3)), gym(SFT).reset()
    labels = batch["input_ids"].clone()
    for row, (_, mask) in zip(labels, responses(batch), strict=True):
        row[torch.cat([torch.tensor([True]), ~mask])] = -100

    def loss_of(model, rows):
        return model(input_ids=batch["input_ids"], labels=labels).loss

    assert_learns_as(member, batch, range(12), loss_of)


def coin(first, second):
    """A model of two tokens, whose logits are always these."""
    config = copy.deepcopy(language.model("gpt2").config)
    config.update({"vocab_size": 2, "tie_word_embeddings": False})
    config.update({"eos_token_id": None, "bos_token_id": None})
    model = type(language.model("gpt2"))(config).requires_grad_(False)
    model.transformer.ln_f.weight.zero_()
    model.transformer.ln_f.bias.copy_(torch.eye(32)[0])
    model.lm_head.weight[:, 0] = torch.tensor([first, second])
    return model


@pytest.mark.parametrize("rows", [None, 1])
def test_token_losses_4_0_0_0_in_uneven_micro_batches_give_1(rows):
    # Token 0 costs 4, and token 1 costs -ln(1 - exp(-4)) = 0.0185.
    small = -math.log1p(-math.exp(-4))
    member = agent(SFT, actor_network=coin(-4, -small), micro_batch_size_per_gpu=rows)
    batch = {
        "input_ids": torch.tensor([[1, 0, 0, 0], [1, 1, 1, 1]]),
        "attention_mask": torch.tensor([[1, 1, 0, 0], [1, 1, 1, 1]]),
        "prompt_lengths": [1, 1],
    }
    assert member.learn(batch)["loss"] == pytest.approx(1 + 3 * small / 4)


@pytest.mark.parametrize("share_prompts", [True, False])
def test_logits_0_and_ln_2_at_half_temperature_give_one_and_four_fifths(share_prompts):
    options = {"group_size": 200, "batch_size": 200, "max_output_tokens": 1, "update_epochs": 2}
    member = agent(
        CISPO, actor_network=coin(0, LN2), temperature=0.5, share_prompts=share_prompts, **options
    )
    ids, masks = member.get_action([{"input_ids": torch.tensor([[1]])}])
    drawn = ids[0][:, 1].float()
    assert drawn.mean() == pytest.approx(0.8, abs=0.085)  # three standard errors
    # The loss is the mean of -r A logp, in which r is the trainer's chance over the sampler's.
    advantages = (drawn - drawn.mean()) / (drawn.std() + 1e-4)
    expected = -(advantages * (0.2 + 0.6 * drawn).log()).mean().item()
    assert member.learn((ids, masks, drawn[None]))["loss"] == pytest.approx(expected, rel=1e-4)


def test_an_end_token_that_is_also_the_pad_is_learned_once():
    batch = {
        "input_ids": torch.tensor([[0, 0, END, END, END]]),
        "attention_mask": torch.tensor([[1, 1, 1, 0, 0]]),
        "prompt_lengths": [1],
    }
    member = agent(SFT, actor_network=coin(0, math.log(3)), pad_token_id=END)
    assert member.learn(batch)["loss"] == pytest.approx(-math.log(0.25 * 0.75) / 2)


@pytest.mark.parametrize("algorithm", [GRPO, GSPO, CISPO, DPO, SFT])
@pytest.mark.parametrize("batch_size", [1, 5, 2**20])
def test_any_batch_size_gives_a_finite_loss(algorithm, batch_size):
    options = {} if algorithm in (DPO, SFT) else {"group_size": 3, "beta": 0.1}
    member = agent(algorithm, batch_size=batch_size, **options)
    metrics = member.learn(experience(member, gym(algorithm, data_batch_size_per_gpu=2)))
    assert np.isfinite(list(metrics.values())).all() and member.is_finite() and member.updates


@pytest.mark.parametrize("loss_type", ["grpo", "dr_grpo", "dapo", "gspo", "cispo"])
def test_a_completion_with_no_tokens_gives_no_nan(loss_type):
    member = shaken(agent(GRPO, group_size=3, loss_type=loss_type, beta=0.1, update_epochs=2))
    ids, masks = member.get_action(gym(GRPO).reset()[:1])
    masks[0][1] = False
    assert math.isfinite(member.learn((ids, masks, [[0, 1, 3]]))["loss"]) and member.is_finite()


def test_the_cosine_schedule_warms_up_decays_and_then_stays():
    member = agent(SFT, lr=0.03, cosine_lr_schedule_config=CosineLRScheduleConfig(5, 0.4))
    batch = gym(SFT).reset()
    # Two steps climb in thirds, and three fall by (1 + cos(k pi / 3)) / 2 = 1, 0.75, 0.25.
    rates = [member.learn(batch)["lr"] for _ in range(6)]
    assert rates == pytest.approx([0.01, 0.02, 0.03, 0.0225, 0.0075, 0.0075])


@pytest.mark.parametrize("schedule", [None, CosineLRScheduleConfig(4, 0.5)])
def test_a_new_lr_and_clip_show_in_the_next_step_and_the_parent_keeps_its_own(schedule):
    parent, batch = (
        shaken(agent(SFT, lr=1e-3, cosine_lr_schedule_config=schedule)),
        gym(SFT).reset(),
    )
    parent.learn(batch)
    slower, clipped = parent.clone(1), parent.clone(2)
    slower.lr, clipped.max_grad_norm = 5e-4, 0.1

    def step(member):
        """The move of the weights, and the norm of the gradient that Adam was given."""

        def flat():
            means = [mean for mean, _ in member.state_dict()["adapter"]["moments"]]
            parts = member.networks()["adapter"].parameters(), means
            return [torch.nn.utils.parameters_to_vector(part).detach() for part in parts]

        weights, mean = flat()
        assert member.learn(batch)["grad_norm"] > 1
        return flat()[0] - weights, ((flat()[1] - 0.9 * mean) / 0.1).norm().item()

    (half, _), (_, tenth), (whole, one) = step(slower), step(clipped), step(parent)
    assert_same(half, whole / 2, atol=1e-7)
    assert (tenth, one) == pytest.approx((0.1, 1), rel=1e-3)
    assert whole.abs().max() == pytest.approx(2e-3 / 3 if schedule else 1e-3, rel=0.01)


def test_a_rollout_stays_that_of_the_weights_which_drew_it():
    member = shaken(agent(GRPO, clip_coef=0.0, max_grad_norm=1e9))
    rollout = experience(member, gym(GRPO, data_batch_size_per_gpu=2))
    assert member.learn(rollout)["loss"] == pytest.approx(0, abs=1e-6)  # every ratio is 1
    member.save_checkpoint("saved")
    twins = [member.clone(), GRPO.load("saved", model=language.model()), member]
    losses = [twin.learn(rollout)["loss"] for twin in twins]
    # With no room to move, a ratio can only count against the policy.
    assert losses[0] == losses[1] == losses[2] > 1e-3
