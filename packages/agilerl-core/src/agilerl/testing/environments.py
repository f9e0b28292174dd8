"""The check of an environment, or of a kind of them."""

import contextlib

import numpy as np

from agilerl.envs.make import Task
from agilerl.envs.randomness import own_randomness
from agilerl.envs.spaces import same_rows
from agilerl.envs.vec import VecEnv
from agilerl.envs.vectorize import legal_action, make_vec_env
from agilerl.errors import UsageError
from agilerl.testing.harness import difference, parsed, require, train_keywords
from agilerl.testing.resumes import require_exact_resume
from agilerl.testing.seeds import require_repeats
from agilerl.testing.snapshots import as_data
from agilerl.training.tasks import load_task

_ENVS, _STEPS = 3, 40
_BRIEF = {"training.evo_steps": 24, "training.eval_steps": 10}
_BRIEF |= {"training.eval_episodes": 2, "training.score_episodes": 2}


def check_environment(task: object, algorithm: str = "PPO", **options: object) -> None:
    """An episode depends on its seed and its actions alone, so that a run resumes exactly.

    `task` is what `train` takes: a Gymnasium id or factory, a `VecEnv` class, or a plugin's name.
    """
    keywords = train_keywords(algorithm, options, _BRIEF, population=2) | {"task": task}
    config = parsed(algorithm, keywords)
    loaded = load_task(config.entry, task, config.sections()["environment"])
    if not isinstance(loaded, Task):
        raise UsageError(f"The loader of {task!r} must return what `gymnasium_task` does.")

    def opened() -> contextlib.closing[VecEnv]:
        with own_randomness([0]):  # as in a run
            return contextlib.closing(make_vec_env(loaded, _ENVS, "sync"))

    def played() -> list[object]:
        with opened() as envs:
            return _play(envs, 0)

    require_repeats(played, "An episode", "Draw from a generator that its reset has seeded.")
    with opened() as envs, opened() as restored:
        require(envs.resumable, "It is not `resumable`, so a resumed run starts new episodes.")
        _play(envs, 0)
        lost = restored.load_state_dict(envs.state_dict())
        require(
            not lost and difference(_play(envs, _STEPS), _play(restored, _STEPS)) is None,
            "A resumed run cannot restore its episodes from their seeds and actions. It keeps "
            "state from one episode to the next, or its environments share a generator, or a "
            "reset ignores the seed.",
        )
    require_exact_resume(algorithm, keywords, [loaded.source])


def _play(envs: VecEnv, start: int) -> list[object]:
    """Random steps, in which the environments take turns to sit out, and to begin anew."""
    seen, everyone = [], np.arange(envs.num_envs)
    if not start:
        envs.reset(everyone.tolist(), everyone.tolist())
    for time in range(start, start + _STEPS):
        seeds, before = (time + 1) * envs.num_envs + everyone, envs.obs.copy()
        actions = np.concatenate([legal_action(envs, int(x), i) for i, x in enumerate(seeds)])
        step = envs.step(actions, everyone != time % (envs.num_envs + 1))
        seen.append(as_data(step))
        ended = step.indices[step.ended]
        if envs.independent:
            unmoved = np.delete(same_rows(before, envs.obs), step.indices).all()
            require(unmoved, "A step has changed an environment that is not among its `indices`.")
            ended = np.union1d(ended, everyone[(time + everyone * 5) % 17 == 16])
        envs.reset_done(ended.tolist(), seeds[ended].tolist())
    return seen
