"""Recurrent IPPO and MAPPO."""

import numpy as np
import pytest

from agilerl.algorithms import IPPO, MAPPO
from agilerl.engine.learner import Learner
from agilerl.training.train_multi_agent_on_policy import train_multi_agent_on_policy
from agilerl.utils.utils import make_multi_agent_vect_envs
from support import assert_same
from teams import HEAD, Scripted, Team, built, gather

LIVES = {"a_0": "xT", "b": "x.xxU", "a_1": "xxxxT"}


def by_hand_in_a_bare_environment(agent, env, episodes):
    lists, done = [{name: [] for name in agent.agent_ids} for _ in range(6)], {}
    for _ in range(episodes):
        (obs, _), hidden = env.reset(), None
        while env.agents:
            obs = {name: obs[name] for name in obs if name in env.agents}
            actions, log_probs, _, values, hidden = agent.get_action(obs, hidden_state=hidden)
            after, rewards, ends, cuts, _ = env.step({name: x[0] for name, x in actions.items()})
            step = obs, actions, log_probs, rewards, done, values
            for kept, new in zip(lists, step, strict=True):
                for name in kept:
                    kept[name].append(new.get(name))
            obs, done = after, {name: ends[name] or cuts[name] for name in ends}
    agent.learn((*lists, obs, done))


@pytest.mark.parametrize("way", ["loop", "by hand", "bare by hand"])
@pytest.mark.parametrize("kind", [IPPO, MAPPO])
def test_learning_recomputes_the_probabilities_with_which_it_acted(kind, way, monkeypatch):
    divergences, update = [], Learner.update

    def recording(learner, batch):
        losses, errors = update(learner, batch)
        divergences.append(float(errors.max()))
        return losses, errors

    monkeypatch.setattr(Learner, "update", recording)
    env = make_multi_agent_vect_envs(Scripted, 2, **LIVES)
    agent = built(kind, env, recurrent=True, max_seq_len=3, lr=1e-12, update_epochs=1)
    for parameter in agent.actor.parameters():  # so that memory matters
        parameter.data.normal_()
    if way == "loop":
        train_multi_agent_on_policy(env, "", "", [agent], max_steps=20, verbose=False)
    elif way == "by hand":
        agent.learn(gather(agent, env, 10)[0])
    else:
        by_hand_in_a_bare_environment(agent, Scripted(**LIVES), 3)
    assert max(divergences) < 1e-6


def test_each_agent_has_its_own_memory_until_it_is_reset():
    agent = built(IPPO, env := Team(), recurrent=True)
    obs, _ = env.reset(seed=0)
    first, second = agent.act(obs), agent.act(obs)
    assert not np.array_equal(first["base_0"], second["base_0"])
    agent.reset_memory()
    assert_same(agent.act(obs | {"scout_0": -obs["scout_0"]})["base_0"], first["base_0"])
    assert_same(agent.act(obs)["base_0"], second["base_0"])


def test_memories_of_different_sizes_are_refused():
    config = HEAD | {"base": {"encoder_config": {"hidden_state_size": 5}}}
    with pytest.raises(ValueError, match="same size of memory"):
        built(IPPO, Team(), recurrent=True, net_config=config)
