"""SAC's updates on a GPU: 32 members against one, and one against a compiled and captured script.

That script follows LeanRL's method: plain torch, `torch.compile`, and a CUDA graph of the update.
Both sides have two critics, two hidden layers of 256, batches of 256 from a replay on the device
and HalfCheetah's sizes, and train the actor at every update. No environment is stepped.
It fails unless 32 members take at most twice the time of one, and one is ahead of the script.
"""

import argparse
import copy
import math
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from agilerl.algorithms import SAC
from agilerl.data.replay import ReplayStorage
from agilerl.devices import capture, captures_graphs, gpu
from agilerl.engine.engine import Engine
from agilerl.training.replay_updater import ReplayUpdater

OBS, ACTIONS, WIDTH, BATCH, ROWS = 17, 6, 256, 256, 100_000
Updates = Callable[[int], object]
"""Takes so many, and returns once they are done."""


def transitions() -> dict[str, Tensor]:
    obs, action = torch.randn(ROWS + 1, OBS), torch.rand(ROWS, ACTIONS) * 2 - 1
    scalars = {"reward": torch.randn(ROWS), "done": torch.zeros(ROWS)}
    return {"obs": obs[:-1], "next_obs": obs[1:], "action": action, **scalars}


def ours(size: int, device: torch.device) -> Updates:
    network = {"latent_dim": WIDTH, "head_config": {"hidden_size": [WIDTH]}}
    boxes = spaces.Box(-9, 9, (OBS,)), spaces.Box(-1, 1, (ACTIONS,))
    members = SAC.population(
        size,
        *boxes,
        net_config=network,
        device=device,
        batch_size=BATCH,
        policy_freq=1,
        n_step=1,
        share_encoders=False,
    )
    memory = ReplayStorage(ROWS, device)
    memory.append(transitions(), np.arange(-1, ROWS - 1))
    engine, updater = Engine("compiled"), ReplayUpdater(memory, members, None)
    engine.begin([member.learner for member in members])
    updater.begin(members, engine)

    def run(count: int) -> object:
        for done in range(0, count, engine.block_size):
            updater.update([min(engine.block_size, count - done)] * size)
        engine.catch_up()
        assert engine.path == "compiled"
        return engine.forward(np.zeros(1, np.int64), np.zeros((1, OBS), np.float32))

    return run


def mlp(inputs: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


def script(device: torch.device, compiles: bool) -> Updates:
    data = {name: value.to(device) for name, value in transitions().items()}
    actor = mlp(OBS, 2 * ACTIONS).to(device)
    critics = nn.ModuleList(mlp(OBS + ACTIONS, 1) for _ in range(2)).to(device)
    targets = copy.deepcopy(critics).requires_grad_(False)
    log_alpha = torch.zeros((), device=device, requires_grad=True)
    for_critics, for_actor = (
        torch.optim.Adam(weights, 3e-4, capturable=device.type == "cuda")
        for weights in (list(critics.parameters()), [*actor.parameters(), log_alpha])
    )

    def draw(obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = actor(obs).chunk(2, 1)
        noise, log_std = torch.randn_like(mean), log_std.clamp(-5, 2)
        action = (mean + noise * log_std.exp()).tanh()
        slope = (1 - action**2 + 1e-6).log()
        return action, (-(noise**2) / 2 - log_std - math.log(2 * math.pi) / 2 - slope).sum(1)

    def values(networks: nn.ModuleList, obs: Tensor, action: Tensor) -> Tensor:
        return torch.cat([network(torch.cat([obs, action], 1)) for network in networks], 1)

    def critic_loss(batch: dict[str, Tensor]) -> Tensor:
        with torch.no_grad():
            action, log_prob = draw(batch["next_obs"])
            ahead = values(targets, batch["next_obs"], action).amin(1) - log_alpha.exp() * log_prob
            target = batch["reward"] + 0.99 * (1 - batch["done"]) * ahead
        return (values(critics, batch["obs"], batch["action"]) - target[:, None]).square().mean()

    def actor_loss(batch: dict[str, Tensor]) -> Tensor:
        action, log_prob = draw(batch["obs"])
        value = values(critics, batch["obs"], action).amin(1)
        tuning = log_alpha * (log_prob.detach() - ACTIONS)
        return (log_alpha.exp().detach() * log_prob - value - tuning).mean()

    wrap = torch.compile if compiles else lambda function: function
    steps = [
        (wrap(loss), optimizer, wrap(optimizer.step))
        for loss, optimizer in ((critic_loss, for_critics), (actor_loss, for_actor))
    ]

    def update() -> None:
        rows = torch.randint(ROWS, (BATCH,), device=device)
        batch = {name: column[rows] for name, column in data.items()}
        for loss, optimizer, step in steps:
            optimizer.zero_grad()
            loss(batch).backward()
            step()
        with torch.no_grad():
            torch._foreach_lerp_(list(targets.parameters()), list(critics.parameters()), 0.005)

    replay = capture(update, device)

    def run(count: int) -> object:
        for _ in range(count):
            replay()
        return log_alpha.item()

    return run


def microseconds(run: Updates, count: int) -> float:
    """For one update: the median of three timings, after one that compiles."""
    timings = []
    for _ in range(4):
        started = time.perf_counter()
        run(count)
        timings.append(time.perf_counter() - started)
    return 1e6 * sorted(timings[1:])[1] / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=gpu())
    parser.add_argument("--updates", type=int, default=2048)
    options = parser.parse_args()
    if (device := options.device) is None:
        sys.exit("Torch sees no GPU.")
    one, many = (microseconds(ours(size, device), options.updates) for size in (1, 32))
    theirs = microseconds(script(device, captures_graphs(device)), options.updates)
    print(f"One member: {one:,.0f} µs an update.")
    print(f"32 members: {many:,.0f} µs, or {many / one:.2f} times that (aim: at most 2).")
    print(f"The script: {theirs:,.0f} µs, or {theirs / one:.2f} times that (aim: over 1).")
    sys.exit(many > 2 * one or theirs <= one)


if __name__ == "__main__":
    main()
