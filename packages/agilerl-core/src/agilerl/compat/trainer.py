"""AgileRL's `LocalTrainer`: a run that is built when it is made, and begins at `train`."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import nn

from agilerl.compat.manifests import API_VERSION
from agilerl.compat.member_files import MemberFiles
from agilerl.compat.specs import Spec, as_data
from agilerl.errors import UsageError, refuse_unknown
from agilerl.plugins.registry import registry
from agilerl.protocols import Algorithm, Reporter
from agilerl.report.guard import as_reporters
from agilerl.runs import yaml
from agilerl.runs.folder import RunFolder
from agilerl.storage import PathLike
from agilerl.training.building import build
from agilerl.training.config import Config, Keywords
from agilerl.training.run import Run, launch
from agilerl.training.starting import read_start

_SECTIONS = ["algorithm", "environment", "training", "network", "mutation", "replay_buffer"]
_SECTIONS += ["selection_strategy", "tournament"]
Section = Spec | Mapping[str, object] | None


class LocalTrainer:
    """Each of the first six arguments is a section of AgileRL's manifest, as a spec or a mapping.

    `algorithm` may also be a name, and `environment` any task of `agilerl.train`. `hpo` stands for
    the default `mutation` and `selection_strategy`. The members start from the saved agent at
    `load_weights_from`, or at `resume_from_checkpoint` also with its hyperparameters.
    """

    run: Run | None = None
    """After `train`: the champion, its score and the run folder."""

    def __init__(
        self,
        algorithm: Section | str,
        environment: object,
        training: Section = None,
        mutation: Section = None,
        selection_strategy: Section = None,
        replay_buffer: Section = None,
        *,
        network: Section = None,
        tournament: Section = None,
        resume_from_checkpoint: PathLike | None = None,
        load_weights_from: PathLike | None = None,
        hpo: bool = False,
        device: str | torch.device = "cpu",
        accelerator: object = None,
        hp_config: Mapping[str, object] | None = None,
        actor_network: nn.Module | None = None,
        critic_network: nn.Module | Sequence[nn.Module] | None = None,
        actor_networks: nn.Module | None = None,
        critic_networks: nn.Module | Sequence[nn.Module] | None = None,
    ) -> None:
        if tournament is not None and selection_strategy is not None:
            raise UsageError("Give selection_strategy or tournament, not both.")
        is_section = isinstance(environment, Spec | Mapping)
        content = {
            "algorithm": {"name": algorithm} if isinstance(algorithm, str) else algorithm,
            "environment": environment if is_section else None,
            "training": training,
            "mutation": mutation,
            "selection_strategy": tournament or selection_strategy,
            "replay_buffer": replay_buffer,
            "network": network,
        }
        self._content = {key: as_data(part) for key, part in content.items() if part is not None}
        own = self._content["algorithm"] = _mapping(self._content["algorithm"])
        settings: dict[str, object] = {"training.hpo": True} if hpo else {}
        if ranges := hp_config or own.pop("hp_config", None):
            settings["mutation.rl_hp_selection"] = as_data(ranges)
        if isinstance(environment, str):
            settings["environment.name"] = environment
        is_peft = not isinstance(own.get("lora_config", {}), Mapping)
        keywords = Keywords(
            task=None if is_section or isinstance(environment, str) else environment,
            device=device,
            accelerator=accelerator,
            actor_network=actor_networks if actor_network is None else actor_network,
            critic_network=critic_networks if critic_network is None else critic_network,
            settings=settings,
            options={"lora": own.pop("lora_config")} if is_peft else {},
        )
        keywords = self._starting(keywords, resume_from_checkpoint, load_weights_from)
        content = {"apiVersion": API_VERSION, **self._content}
        self._loop, self._config = build(Config.parse("LocalTrainer", keywords, content))

    def _starting(
        self, keywords: Keywords, checkpoint: PathLike | None, weights: PathLike | None
    ) -> Keywords:
        if checkpoint is not None and weights is not None:
            raise UsageError("Give resume_from_checkpoint or load_weights_from, not both.")
        if (path := checkpoint or weights) is None:
            return keywords
        if checkpoint and RunFolder(checkpoint).config.exists():
            raise UsageError(f"{path} is a run. This goes on with it: agilerl.resume({path!r})")
        self._content.pop("network", None)  # the agent brings its own
        self._content["algorithm"] = _mapping(self._content["algorithm"]) | {"net_config": None}
        values = read_start(path)["hyperparameters"] if checkpoint else {}
        values = {name: value for name, value in values.items() if not name.startswith("eps_")}
        return replace(keywords, start_from=path, hyperparameters=values)

    @classmethod
    def from_manifest(cls, manifest: PathLike | Section, **options: object) -> Self:
        """From a file or its content. `options` are the constructor's keywords."""
        is_content = isinstance(manifest, Spec | Mapping)
        given = _mapping(as_data(manifest) if is_content else yaml.read(Path(str(manifest))))
        if (version := given.pop("apiVersion", API_VERSION)) != API_VERSION:
            raise UsageError(f"apiVersion must be {API_VERSION}, not {version!r}.")
        given["tournament"] = given.pop("tournament_selection", None)
        refuse_unknown("section", given, _SECTIONS)
        return cls(**dict.fromkeys(_SECTIONS) | given | options)  # type: ignore[arg-type]

    def to_manifest(self) -> dict[str, object]:
        """The run's manifest, with every default written out."""
        return self._config.manifest.data()

    @property
    def population(self) -> list[Algorithm]:
        return self._loop.population.members

    def train(
        self,
        verbose: bool = True,
        save_elite: bool = False,
        elite_path: PathLike | None = None,
        wb: bool = False,
        tensorboard: bool = False,
        tensorboard_log_dir: PathLike | None = None,
        checkpoint_steps: int | None = None,
        checkpoint_path: PathLike | None = None,
        overwrite_checkpoints: bool = False,
        wandb_api_key: str | None = None,
        wandb_kwargs: Mapping[str, object] | None = None,
        *,
        out: PathLike | None = None,
    ) -> tuple[list[Algorithm], list[float]]:
        """Returns the last members and their fitness. `out` is the run folder."""
        if self.run:
            raise UsageError(f"It has trained. Go on with agilerl.resume({str(self.run.out)!r}).")
        config = self._config
        files = MemberFiles(
            f"{config.label}-{config.entry.name}",
            checkpoint_steps,
            checkpoint_path,
            overwrite_checkpoints,
            save_elite,
            elite_path,
        )
        files.warn_of_unused_paths(stacklevel=2)
        wanted = {
            "wandb": wb and {"api_key": wandb_api_key, **(wandb_kwargs or {})},
            "tensorboard": tensorboard and {"log_dir": as_data(tensorboard_log_dir)},
        }
        reporters: list[Reporter] = [
            registry().load("reporter", name)(**options)
            for name, options in wanted.items()
            if isinstance(options, dict) and config.ranks.is_main
        ]
        reporters += as_reporters(lambda row: files.save(self.population))
        folder = None if out is None else RunFolder(out, config.ranks)
        if folder:
            folder.refuse_if_taken()
        with contextlib.closing(self):
            self.run = launch(self._loop, config, folder, verbose, reporters)
        return self.population, self._loop.fitnesses[-1]

    def close(self) -> None:
        """Close the environments. `train` does so too."""
        self._loop.population.close()


def _mapping(given: object) -> dict[str, object]:
    if not isinstance(given, Mapping):
        raise UsageError(f"Expected a mapping of settings, not {given!r}.")
    return dict(given)
