"""From a manifest to a loop that is ready to run. All bad input is refused here."""

import contextlib
import secrets
from collections.abc import Mapping
from typing import Any

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.distributed import Ranks
from agilerl.envs.randomness import own_randomness
from agilerl.errors import UsageError
from agilerl.hpo.evolution import Evolution
from agilerl.hpo.schedule import Schedule
from agilerl.plugins.extras import import_extra
from agilerl.plugins.registry import registry
from agilerl.runs.manifest import Manifest
from agilerl.training.data_parallel import DataParallel
from agilerl.training.loop import Loop, Plan
from agilerl.training.ray.population import OnRay
from agilerl.training.search import make_evolution, make_schedule
from agilerl.training.setup import make_population


def assemble(
    manifest: Manifest, objects: Mapping[str, Any], ranks: Ranks | None = None
) -> tuple[Loop, Manifest]:
    """Also returns the manifest with every default and automatic choice written out."""
    manifest, ranks = manifest.model_copy(deep=True), ranks or Ranks()
    training = manifest.training
    if training.seed is None:
        training.seed = ranks.on_main(lambda: secrets.randbelow(2**31))
    _check(manifest, objects, ranks)
    evolution: Evolution | Schedule = make_evolution(manifest, objects.get("selection"))
    population: Any
    with own_randomness([training.seed, *b"build"]):
        population, task = make_population(manifest, objects, ranks.accelerator)
    manifest.plugins = {
        name: distribution
        for kind, name in manifest.registered_names()
        if (distribution := registry().provider(kind, name))
    }
    with contextlib.ExitStack() as undo:
        undo.callback(population.close)
        if manifest.schedule:
            evolution = make_schedule(manifest, type(population.members[0]))
        evolution.start(population.members)
        for section, choices in population.resolved().items():
            for key, value in choices.items():
                target = getattr(manifest, section)
                (target if isinstance(target, dict) else vars(target))[key] = value
        if training.eval_loop:
            training.eval_episodes = training.eval_loop * (manifest.environment.num_envs or 1)
        training.eval_loop = None
        if training.on_workers:
            population = OnRay(population, manifest, objects)
        elif ranks.count > 1 and isinstance(population.members[0], RLAlgorithm):
            population = DataParallel(population, ranks)
        undo.pop_all()
    assert training.steps and training.evo_steps
    plan = Plan(
        steps=training.steps,
        generation_steps=training.evo_steps * training.pop_size,
        episodes=training.eval_episodes,
        target=training.target_score,
        keep_champion=True,
        threads=training.threads or 1,
        seed=[training.seed, ranks.index],
    )
    return Loop(population, evolution, plan, task_measure=getattr(task, "measure", "")), manifest


def _check(manifest: Manifest, objects: Mapping[str, Any], ranks: Ranks) -> None:
    for keyword, description in manifest.objects.items():
        if keyword not in objects:
            raise UsageError(
                f"This run's {keyword} is a Python object ({description}), which is not stored as "
                f"data. Pass it again from Python, as {keyword}=..."
                + (keyword == "task")
                * " On the command line, give the task as `module:Class`."
            )
    if "name" not in manifest.algorithm:
        raise UsageError("algorithm.name is required.")
    if ranks.accelerator and manifest.training.device not in (
        "auto",
        ranks.accelerator.device.type,
    ):
        raise UsageError(
            f"The accelerator has chosen {ranks.accelerator.device}. Leave device out."
        )
    if manifest.training.on_workers:
        import_extra("ray", "Training on workers", "ray")
        if ranks.accelerator:
            raise UsageError("Use workers or an accelerator, not both.")
