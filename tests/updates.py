"""Comparing a language agent's update with plain autograd's, or with another agent's."""

import copy

import numpy as np
import pytest
import torch

from support import assert_same


def logprobs(model, tokens, mask, temperature=1.0):
    """Of one sequence, from all its logits."""
    logits = model(input_ids=tokens[None]).logits[0, :-1] / temperature
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[mask, 0]


def adapter_of(model):
    return {name: p.detach() for name, p in model.named_parameters() if "lora_" in name}


def assert_learns_as(member, batch, minibatches, loss_of):
    """`loss_of(model, rows)` is one step's loss, which torch's Adam lowers on a copy."""
    model, steps = copy.deepcopy(member.actor), []
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimiser = torch.optim.Adam(parameters, member.lr)
    for rows in minibatches:
        optimiser.zero_grad()
        (loss := loss_of(model, rows)).backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, member.max_grad_norm)
        steps.append((loss.item(), norm.item()))
        optimiser.step()
    metrics = member.learn(batch)
    assert [metrics["loss"], metrics["grad_norm"]] == pytest.approx(np.mean(steps, 0), 1e-3, 1e-6)
    assert_same(adapter_of(member.actor), adapter_of(model), atol=member.lr / 20)


def learned(member, batch):
    """The metrics and gradient of a first step. Adam's mean then holds a tenth of the gradient."""
    member.max_grad_norm = 1e9
    metrics = member.learn(batch)
    means = [mean.flatten() for mean, _ in member.state_dict()["adapter"]["moments"]]
    return metrics, 10 * torch.cat(means)


def assert_learn_alike(one, other, batch, tolerance=1e-4):
    (metrics, gradient), (expected, wanted) = learned(one, batch), learned(other, batch)
    assert metrics == pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
    assert torch.dist(gradient, wanted) < tolerance * wanted.norm()
