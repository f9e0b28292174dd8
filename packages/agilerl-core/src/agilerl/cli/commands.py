"""The subcommands. Progress goes to standard error, and results to standard output."""

import contextlib
import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import click

import agilerl
from agilerl.cli import listings
from agilerl.errors import UsageError
from agilerl.plugins.extras import ALGORITHM_EXTRAS, import_extra
from agilerl.plugins.hooks import API_VERSION
from agilerl.plugins.registry import agent_options, canonical, every_option, registry

if TYPE_CHECKING:
    from agilerl.training.run import Run

T = TypeVar("T")

_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_steps = click.option("--steps", metavar="N", help="Training steps, summed over the population.")
_seconds = click.option("--seconds", metavar="S", help="A budget of wall-clock time, in all.")
_fitness = click.option(
    "--fitness", metavar="KEY", help="Judge by a key of the last info, or by `module:function`."
)
_target = click.option("--target", metavar="X", help="Stop once this score is confirmed.")
_device = click.option("--device", metavar="D", help="auto, cpu, cuda, cuda:N or mps.")
_dataset = click.option(
    "--dataset", metavar="DATA", help="Learn offline: a Minari id, HDF5 or npz, or dialogues."
)
_accelerate = click.option(
    "--accelerate", is_flag=True, help="Share the work among the processes of `accelerate launch`."
)
_workers = click.option("--workers", metavar="N", help="Ray workers that share the members, or 0.")
_ray = click.option("--ray", metavar="ADDRESS", help="Their cluster: HOST:PORT, auto or local.")
_reporter = click.option(
    "--reporter", "reporters", multiple=True, metavar="NAME", help="tensorboard or wandb."
)
_quiet = click.option("--quiet", is_flag=True, help="Show no progress.")


def _algorithm_options() -> dict[str, str]:
    takers: dict[str, dict[str, list[str]]] = {}
    for algorithm, option in every_option():
        takers.setdefault(option.name, {}).setdefault(option.help, []).append(algorithm)
    return {
        name: " ".join(f"{', '.join(algorithms)}: {text}" for text, algorithms in by_help.items())
        for name, by_help in takers.items()
    }


def _exporters() -> dict[str, str]:
    """With the options that loading the agent may need."""
    forms = {entry.name: entry.summary for _, entry in registry().entries("exporter")}
    return forms | {k: option.help for k, option in agent_options().items() if option.exported}


class _Extended(click.Command):
    """A command that also takes the options which plugins declare, with their help by name."""

    offered: Callable[[], dict[str, str]]

    @functools.cached_property
    def _added(self) -> list[click.Parameter]:
        taken = {parameter.name for parameter in self.params}
        return [
            click.Option([f"--{name.replace('_', '-')}", name], help=text)
            for name, text in type(self).offered().items()
            if name not in taken
        ]

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), *self._added]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = {canonical(word) for word in args}
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption:
            for name in ALGORITHM_EXTRAS:
                if canonical(name) in words:  # its plugin may be what is missing
                    registry().find("algorithm", name)
            raise


class _WithAlgorithmOptions(_Extended):
    offered = _algorithm_options


class _WithExporters(_Extended):
    offered = _exporters


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="agilerl-core", prog_name="agilerl")
def command() -> None:
    """Reinforcement learning that evolves its own hyperparameters and networks."""


@command.command(cls=_WithAlgorithmOptions)
@click.argument("algorithm")
@click.argument("task", required=False)
@_steps
@_seconds
@click.option("--seeds", metavar="N", help="Independent runs, with one report of them all.")
@_fitness
@click.option("--eval-task", metavar="TASK", help="Judge on this task instead.")
@click.option("--start-from", metavar="PATH", help="A run or a saved agent.")
@click.option("--instances", metavar="N", help="The most environments that may exist at once.")
@click.option("--population", metavar="N", help="1 is one agent. More imply a tournament.")
@click.option("--seed", metavar="N", help="Drawn at random, and recorded, if left out.")
@_target
@click.option("--out", metavar="DIR", help="The run folder. By default a new one under runs/.")
@_device
@_dataset
@click.option("--engine", metavar="PATH", help="auto, plain, stacked, compiled or compiled_bf16.")
@click.option(
    "--selection",
    metavar="NAME",
    help="leader, tournament, halving, multi_frequency, none, or a plugin's.",
)
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Fix a hyperparameter (lr=3e-4), search it (lr=[1e-4,1e-2]), or set any key of a "
    "manifest (training.evo_steps=500).",
)
@_workers
@_ray
@_accelerate
@_reporter
@_quiet
@_json
def train(assignments: tuple[str, ...], **options: Any) -> None:
    """Evolve a population: `agilerl train DQN CartPole-v1`, or `agilerl train run.yaml`.

    By default a leader trains for 400,000 steps, with up to 3 challengers when it stalls. Some
    algorithms have other budgets.
    """
    from agilerl.runs.yaml import parse

    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (key.strip() and equals and value.strip()):
            raise UsageError(f"--set takes KEY=VALUE, not {assignment!r}.")
        settings[key.strip()] = parse(value, f"--set {key}")
    _run(agilerl.train, settings=settings, **options)


@command.command(cls=_WithAlgorithmOptions)
@click.argument("folder", metavar="DIR")
@_steps
@_seconds
@_target
@_device
@_dataset
@click.option("--task", help="The run's data if it has moved, or `module:Class` for a Python task.")
@_workers
@_ray
@_accelerate
@_reporter
@_quiet
@_json
def resume(**options: Any) -> None:
    """Go on with a run from its last checkpoint."""
    _run(agilerl.resume, **options)


@command.command("eval", cls=_WithAlgorithmOptions)
@click.argument("folder", metavar="DIR")
@click.option("--episodes", metavar="N", help="By default 100, or all of a table's rows.")
@click.option("--seed", default="0", metavar="N", show_default=True)
@click.option("--task", help="Another task than the run's own: an id, or `module:Class`.")
@_fitness
@click.option("--video", metavar="FILE", help="Film the first episode: .mp4, .webm or .gif.")
@_json
def evaluate(as_json: bool, **options: Any) -> None:
    """Score a run's champion, or a saved agent, on fresh episodes."""
    from agilerl.training.api import evaluate_run

    result = _printing_to_stderr(lambda: evaluate_run(**options))
    mean, deviation = _rounded(result.mean, result.std)
    text = f"Mean {mean}, deviation {deviation}, over {len(result.returns)} episodes."
    text += _parts(result.parts)
    click.echo(_strict_json(dataclasses.asdict(result)) if as_json else text)


@command.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option("--out", metavar="FILE", help="By default DIR/report.html, or comparison.html.")
def report(folders: tuple[str, ...], out: str | None) -> None:
    """Write a run's page of charts, or a page that compares several runs."""
    click.echo(agilerl.write_report(folders, out))


@command.command(cls=_WithExporters)
@click.argument("folder", metavar="DIR")
@click.option("--sample", is_flag=True, help="Draw actions, as act(deterministic=False) does.")
def export(folder: str, sample: bool, **targets: str | None) -> None:
    """Write a run's champion, or a saved agent, in a form that needs no agilerl."""
    paths = _printing_to_stderr(lambda: agilerl.export(folder, deterministic=not sample, **targets))
    for path in paths:
        click.echo(f"Saved in {path}")


@command.command()
@click.argument("name", required=False)
def algorithms(name: str | None) -> None:
    """List the installed algorithms, or one's hyperparameters."""
    click.echo(listings.hyperparameters(name) if name else listings.algorithms())


@command.command()
@click.argument("file")
@click.option("--strict", is_flag=True, help="Also fail if this machine lacks what it names.")
def validate(file: str, strict: bool) -> None:
    """List all of a manifest's problems. This makes its task and its agents, but trains nothing."""
    from agilerl.training.validation import problems_of

    problems = _printing_to_stderr(lambda: problems_of(file))
    for line, message, is_absent in problems:
        click.echo(f"{file}:{line}: {'not on this machine: ' * is_absent}{message}")
    if count := sum(strict or not problem.is_absent for problem in problems):
        raise UsageError(f"{file} has {count} problem{'s' * (count > 1)}.")
    rest = " Its task and its agents could not be made here, so they are not checked."
    click.echo(f"{file} is valid.{rest * bool(problems)}")


@command.command()
def schema() -> None:
    """Print a JSON Schema of manifests, with the installed plugins' keys, for an editor."""
    from agilerl.cli.schema import manifest_schema

    click.echo(json.dumps(_printing_to_stderr(manifest_schema), indent=1, allow_nan=False))


@command.group(invoke_without_command=True)
@_json
@click.pass_context
def plugins(context: click.Context, as_json: bool) -> None:
    """List the installed plugins, what each offers, and any that failed to load."""
    if context.invoked_subcommand:
        if as_json:
            raise UsageError("--json is only for the list of plugins.")
    elif as_json:
        click.echo(json.dumps({"api": API_VERSION, "plugins": listings.plugin_rows()}))
    else:
        click.echo(listings.plugins())


@plugins.command()
@click.argument("name")
def new(name: str) -> None:
    """Write a package that registers an algorithm of this name, with its tests."""
    from agilerl.cli.scaffold import write_plugin

    folder = write_plugin(name)
    click.echo(f"Saved in {folder}. Next: pip install -e ./{folder} pytest && pytest {folder}")


def _printing_to_stderr(work: Callable[[], T]) -> T:
    """Whatever an environment prints must not get into the result."""
    with contextlib.redirect_stdout(sys.stderr):
        return work()


def _strict_json(value: object) -> str:
    from agilerl.runs.journal import jsonable

    return json.dumps(jsonable(value))


def _rounded(mean: float, deviation: float) -> tuple[str, str]:
    digits = 1 if max(abs(mean), deviation) >= 10 else 3
    return f"{mean:.{digits}f}", f"{deviation:.{digits}f}"


def _brief(value: float) -> str:
    return f"{value:.3g}" if 0 < abs(value) < 0.1 else _rounded(value, 0)[0]


def _parts(parts: Mapping[str, float]) -> str:
    return "".join(f"\n  {name}: {_brief(value)}" for name, value in parts.items())


def _run(
    work: Callable[..., "Run"],
    accelerate: bool,
    quiet: bool,
    as_json: bool,
    **options: object,
) -> None:
    from agilerl.distributed import Ranks

    library = accelerate and import_extra("accelerate", "--accelerate", "accelerate")
    accelerator = _printing_to_stderr(library.Accelerator) if library else None
    run = _printing_to_stderr(lambda: work(**options, progress=not quiet, accelerator=accelerator))
    if Ranks(accelerator).is_main:
        describe = _describe_seeds if run.runs else _describe
        click.echo(_strict_json(_fields(run)) if as_json else describe(run))


def _fields(run: "Run") -> dict[str, object]:
    fields = {name: value for name, value in vars(run).items() if name not in ("best", "journal")}
    return fields | {"runs": list(map(_fields, run.runs))}


def _describe(run: "Run") -> str:
    score, deviation = _rounded(run.score, run.score_std)
    where = "held-out data" if run.caveat else "fresh episodes"
    lines = [
        f"{'Solved' if run.solved else 'Finished'} after {run.steps:,} steps and "
        f"{run.seconds:.0f} s.",
        f"On {where} the champion scores {score} (deviation {deviation})"
        f"{run.measure and f', as {run.measure}'}.{_parts(run.parts)}",
        f"That is from only {run.score_episodes} of them." if run.score_episodes < 30 else "",
        _faults(run),
        run.caveat,
        run.verdict,
        f"Saved in {run.out}",
    ]
    return "\n".join(filter(None, lines))


def _describe_seeds(whole: "Run") -> str:
    values = whole.score, *(whole.interval or ()), *(run.score for run in whole.runs)
    iqm, low, high, *scores = (_rounded(value, abs(whole.score))[0] for value in values)
    lines = [
        f"The champions of {len(scores)} seeds score {', '.join(scores)}"
        f"{whole.measure and f', as {whole.measure}'}.",
        f"Their interquartile mean is {iqm} (95% interval {low} to {high}).",
        _faults(whole),
        whole.caveat,
        f"Saved in {whole.out}",
    ]
    return "\n".join(filter(None, lines))


def _faults(run: "Run") -> str:
    return f"Faults of the simulator: {run.faults:,}." if run.faults else ""
