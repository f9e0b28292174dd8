# ruff: noqa: NPY002
import random
from collections import Counter
from typing import ClassVar

import numpy as np
import torch

from agilerl.protocols import Proposal
from stranger.evolution import Seniority

TEMPERATURE = [1.0]


@torch.no_grad()
def torch_noise(agent, rng, settings):
    for parameter in agent.actor.parameters():
        parameter += 0.01 * torch.randn_like(parameter)
    return {"deviation": 0.01}


def numpy_choice(agent, rng, settings):
    agent.lr *= np.random.choice([0.8, 1.2])
    return {"lr": agent.lr}


def unseeded_scale(agent, rng, settings):
    agent.lr *= np.random.default_rng().uniform(0.8, 1.2)
    return {"lr": agent.lr}


def cooling(agent, rng, settings):
    TEMPERATURE[0] *= 0.9
    agent.lr *= 1 + TEMPERATURE[0] * rng.uniform(-0.5, 0.5)
    return {"lr": agent.lr}


def silent(agent, rng, settings):
    agent.lr /= 2


def tensor_record(agent, rng, settings):
    return {"norm": next(agent.actor.parameters()).norm()}


def freezing(agent, rng, settings):
    agent.actor.requires_grad_(False)
    return {}


class Shuffling:
    def parents(self, members, rng):
        return [max(random.sample(range(4), 2), key=lambda i: members[i].fitness[-1])] * 4


class Redrawing:
    def __init__(self):
        self.rng = np.random.default_rng()

    def propose(self, history, members, rng):
        return [Proposal(i, hyperparameters={"lr": self.rng.uniform(1e-4, 1e-3)}) for i in range(4)]


class ClassMemory(Seniority):
    leads: ClassVar = Counter()

    def __init__(self):
        pass


class HalfSaved(Seniority):
    rounds = 0

    def propose(self, history, members, rng):
        self.rounds += 1
        return super().propose(history, members, rng)

    def state_dict(self):
        return {"rounds": self.rounds}

    def load_state_dict(self, state):
        self.rounds = state["rounds"]


class KeepsAnAgent(Seniority):
    def propose(self, history, members, rng):
        self.best = max(members, key=lambda member: member.fitness[-1]).clone()
        return super().propose(history, members, rng)


class Ascending:
    def parents(self, members, rng):
        return sorted(range(4), key=lambda i: members[i].fitness[-1])[:2] * 2
