"""The subcommands. Progress goes to standard error, and results to standard output."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any

import click

import agilerl
from agilerl._errors import UsageError
from agilerl.cli import _listings

_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_steps = click.option("--steps", metavar="N", help="Training steps, summed over the population.")
_target = click.option("--target", metavar="X", help="Stop once this score is confirmed.")
_device = click.option("--device", metavar="D", help="auto, cpu, cuda or cuda:N.")
_dataset = click.option(
    "--dataset", metavar="DATA", help="Learn offline from a Minari id, or an HDF5 or npz file."
)
_quiet = click.option("--quiet", is_flag=True, help="Show no progress.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="agilerl-core", prog_name="agilerl")
def command() -> None:
    """Reinforcement learning that evolves its own hyperparameters and networks."""


@command.command()
@click.argument("algorithm")
@click.argument("task", required=False)
@_steps
@click.option("--population", metavar="N", help="Members. 1 is ordinary training.")
@click.option("--seed", metavar="N", help="Drawn at random, and recorded, if left out.")
@_target
@click.option("--out", metavar="DIR", help="The run folder. By default a new one under runs/.")
@_device
@_dataset
@click.option("--engine", metavar="PATH", help="auto, plain, stacked or compiled.")
@click.option("--selection", metavar="NAME", help="tournament, none, or a plugin's rule.")
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Fix a hyperparameter (lr=3e-4), search it (lr=[1e-4,1e-2]), or set any key of a "
    "manifest (training.evo_steps=500).",
)
@_quiet
@_json
def train(assignments: tuple[str, ...], quiet: bool, as_json: bool, **options: Any) -> None:
    """Evolve a population: `agilerl train DQN CartPole-v1`, or `agilerl train run.yaml`.

    By default 8 members take 400,000 steps between them, or for PPO 4,000,000.
    """
    from agilerl.runs import _yaml

    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (key.strip() and equals and value.strip()):
            raise UsageError(f"--set takes KEY=VALUE, not {assignment!r}.")
        settings[key.strip()] = _yaml.parse(value, f"--set {key}")
    _show_run(lambda: agilerl.train(**options, settings=settings, progress=not quiet), as_json)


@command.command()
@click.argument("folder", metavar="DIR")
@_steps
@_target
@_device
@_dataset
@_quiet
@_json
def resume(quiet: bool, as_json: bool, **options: Any) -> None:
    """Go on with a run from its last checkpoint."""
    _show_run(lambda: agilerl.resume(**options, progress=not quiet), as_json)


@command.command("eval")
@click.argument("folder", metavar="DIR")
@click.option("--episodes", default="100", metavar="N", show_default=True)
@click.option("--seed", default="0", metavar="N", show_default=True)
@click.option("--task", metavar="ID", help="Another task than the run's own.")
@_json
def evaluate(as_json: bool, **options: Any) -> None:
    """Score a run's champion, or a saved agent, on fresh episodes."""
    from agilerl.training._api import evaluate_run

    result = _aside(lambda: evaluate_run(**options))
    text = (
        f"Mean {result.mean:.1f}, deviation {result.std:.1f}, over {len(result.returns)} episodes."
    )
    click.echo(_strict_json(dataclasses.asdict(result)) if as_json else text)


@command.command()
@click.argument("name", required=False)
def algorithms(name: str | None) -> None:
    """List the installed algorithms, or one's hyperparameters."""
    click.echo(_listings.hyperparameters(name) if name else _listings.algorithms())


@command.command()
@_json
def plugins(as_json: bool) -> None:
    """List the installed plugins, what each offers, and any that failed to load."""
    click.echo(json.dumps({"plugins": _listings.plugin_rows()}) if as_json else _listings.plugins())


def _aside(work: Callable[[], Any]) -> Any:
    """Whatever an environment prints must not get into the result."""
    with contextlib.redirect_stdout(sys.stderr):
        return work()


def _strict_json(value: Any) -> str:
    from agilerl.runs._journal import jsonable

    return json.dumps(jsonable(value))


def _show_run(work: Callable[[], Any], as_json: bool) -> None:
    run = _aside(work)
    if as_json:
        fields = {k: v for k, v in vars(run).items() if k not in ("best", "history")}
        click.echo(_strict_json(fields | {"out": str(run.out)}))
        return
    click.echo(
        f"{'Solved' if run.solved else 'Finished'} after {run.steps:,} steps and "
        f"{run.seconds:.0f} s. On fresh episodes the champion scores {run.score:.1f} "
        f"(deviation {run.score_std:.1f}).\nSaved in {run.out}"
    )
