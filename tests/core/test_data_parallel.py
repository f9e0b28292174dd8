"""Two real processes that pool their gradients, in the classic loops and the short way."""

from pathlib import Path

import pytest
import torch

import agilerl
import pooled
from support import assert_close, assert_same, dqn, launch, random_batch

pytest.importorskip("accelerate")


def test_two_processes_stay_as_one():
    launch(pooled.__file__)
    main, other = (torch.load(f"found-{i}.pt", weights_only=False) for i in (0, 1))
    assert main.pop("experience") != other.pop("experience")
    assert_same(main, other)

    alone = dqn(rescale=False)
    for seed in range(3):
        alone.learn(random_batch(seed=seed))
    assert_close(main["halves"], alone.actor.state_dict())

    for members, fitness in main["loops"].values():
        assert len(fitness) == 3 and all(member["updates"] for member in members)
    assert not list(Path().glob("saved-1*"))
    assert agilerl.load("saved-0.pt").updates
    assert [row["steps"] for row in main["history"]] == [100, 200, 300]
    assert agilerl.resume("run", steps=400, progress=False).generations == 4
