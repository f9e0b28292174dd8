"""The check of a network block."""

import copy
import json
from collections.abc import Mapping
from typing import cast

import torch
from torch import nn

from agilerl.modules.base import EvolvableModule, find_mutations
from agilerl.protocols import Algorithm
from agilerl.testing.checks import check_engines, require_intact
from agilerl.testing.evolution import Always
from agilerl.testing.harness import (
    FEW_STEPS,
    flat_weights,
    require,
    require_equal,
    train_keywords,
    untrained,
)
from agilerl.testing.learning import check_learns
from agilerl.testing.resumes import require_exact_resume
from agilerl.testing.seeds import UNSEEDED, require_other_weights, require_repeats
from agilerl.testing.snapshots import attributes, differing

_TRIALS = 3
_TORCH_NAMES = vars(nn.Module()).keys()


def check_block(
    block: type[nn.Module] | str,
    algorithm: str = "DQN",
    paths: tuple[str, ...] = ("stacked", "compiled"),
    **options: object,
) -> None:
    """As an encoder, a block follows its seed, keeps its state, mutates, compiles and learns.

    `block` is its class or its registered name. `network` may give its `encoder_config`.
    """
    network = cast(Mapping[str, object], options.get("network") or {})
    options = options | {"network": {**network, "encoder_cls": block}}
    keywords = train_keywords(algorithm, options, population=1)

    def first_weights(seed: int) -> torch.Tensor:
        with untrained(algorithm, keywords | {"seed": seed}) as population:
            return flat_weights(_encoder(population.members[0]))

    first, again, other = (first_weights(keywords["seed"] + offset) for offset in (0, 0, 1))
    require(
        torch.equal(first, again),
        f"Its constructor draws from {UNSEEDED}. Use torch's global one, which is seeded there.",
    )
    require_other_weights(first, other, "the block")
    with untrained(algorithm, keywords) as population:
        (agent,) = population.members
        before = copy.deepcopy(_encoder(agent).state_dict())
        population.train(FEW_STEPS)
        for name, parameter in (encoder := _encoder(agent)).named_parameters():
            moved = not (parameter.requires_grad and torch.equal(parameter, before[name]))
            require(moved, f"No gradient reaches its `{name}`. Look for a `detach`.")
        _require_kept(encoder, _encoder(agent.clone()))
        for kind in ("node", "layer"):
            for path, mutate in find_mutations(encoder, kind).items():
                _require_sound(encoder, path)
                mutate(seed=0)
                _require_kept(encoder, _encoder(agent.clone()))
                require_intact(population, keywords, f"After {path}")
    keywords |= {"selection": Always("arch_mut")}
    keywords["settings"] |= {"training.score_episodes": 2}
    require_exact_resume(algorithm, keywords, [type(encoder)])
    check_engines(algorithm, paths, **options)
    check_learns(algorithm, **options)


def _encoder(agent: Algorithm) -> nn.Module:
    return next(iter(agent.networks().values())).get_submodule("encoder")


def _require_kept(block: nn.Module, twin: nn.Module) -> None:
    for path, part in block.named_modules():
        lost = differing(attributes(part), attributes(twin.get_submodule(path)))
        names = sorted(f"`{path}.{name}`".replace("`.", "`") for name in lost - _TORCH_NAMES)
        require(
            not names,
            f"A copy or a resumed run loses its {', '.join(names)}. Keep a statistic in a buffer, "
            "and a setting in `init_dict`.",
        )


def _require_sound(block: nn.Module, path: str) -> None:
    """The mutation at `path` repeats from a seed and from its keywords, and `init_dict` follows."""
    owner, _, method = path.rpartition(".")

    def mutated(**keywords: object) -> tuple[nn.Module, Mapping[str, object] | None]:
        twin = copy.deepcopy(block.get_submodule(owner))
        return twin, getattr(twin, method)(**keywords)

    def states() -> list[object]:
        return [mutated(seed=seed)[0].state_dict() for seed in range(_TRIALS)]

    require_repeats(states, f"`{path}`", "Draw from `np.random.default_rng(seed)`.")
    for twin, keywords in (mutated(seed=seed) for seed in range(_TRIALS)):
        repeated = block.get_submodule(owner) if keywords is None else mutated(**keywords)[0]
        cause = "It must return the keywords that repeat it, or None if it has changed nothing."
        require_equal(twin.state_dict(), repeated.state_dict(), f"After `{path}`, a twin", cause)
        assert isinstance(twin, EvolvableModule)
        try:
            type(twin)(**json.loads(json.dumps(twin.init_dict))).load_state_dict(twin.state_dict())
        except (RuntimeError, TypeError) as error:
            raise AssertionError(
                f"After `{path}`, `init_dict` is not JSON that builds the block as it is. {error}"
            ) from None
