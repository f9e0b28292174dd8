"""Commands that also take the options which plugins declare."""

import functools
from collections.abc import Callable

import click

from agilerl.plugins.extras import ALGORITHM_EXTRAS
from agilerl.plugins.registry import agent_options, canonical, every_option, registry


def algorithm_options() -> dict[str, str]:
    takers: dict[str, list[str]] = {}
    helps: dict[str, str] = {}
    for algorithm, option in every_option():
        takers.setdefault(option.name, []).append(algorithm)
        helps.setdefault(option.name, option.help)
    return {name: f"{', '.join(takers[name])}: {text}" for name, text in helps.items()}


def exporters() -> dict[str, str]:
    """With the options that loading the agent may need."""
    forms = {entry.name: entry.summary for _, entry in registry().entries("exporter")}
    return forms | {k: option.help for k, option in agent_options().items() if option.exported}


class _Extended(click.Command):
    offered: Callable[[], dict[str, str]]

    @functools.cached_property
    def _added(self) -> list[click.Parameter]:
        own = {parameter.name for parameter in self.params}
        return [
            click.Option([f"--{name.replace('_', '-')}", name], help=text)
            for name, text in type(self).offered().items()
            if name not in own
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


class WithAlgorithmOptions(_Extended):
    offered = algorithm_options


class WithExporters(_Extended):
    offered = exporters
