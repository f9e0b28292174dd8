"""What a hand-written loop reports: a progress bar, scores, and its members' hyperparameters."""

import logging
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from agilerl.distributed import Ranks
from agilerl.protocols import Algorithm


class ProgressBar:
    """It has the methods of tqdm that training scripts call."""

    def __init__(self, total: int, disable: bool = False) -> None:
        self.n, self.total = 0, total
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            *columns,
            TextColumn("{task.fields[postfix]}", markup=False),
            console=Console(stderr=True),
            redirect_stdout=Console().is_terminal,
            disable=disable,
        )
        self._task = self._progress.add_task("Training", total=total, postfix="")
        self._progress.start()

    def update(self, n: int = 1) -> None:
        self.n += n
        self._progress.update(self._task, completed=self.n)

    def write(self, text: str) -> None:
        print(text)

    def set_description(self, text: str) -> None:
        self._progress.update(self._task, description=text)

    def set_postfix_str(self, text: str) -> None:
        self._progress.update(self._task, postfix=text)

    def set_postfix(self, values: Mapping[str, object] | None = None, **more: object) -> None:
        self.set_postfix_str(", ".join(f"{k}={v}" for k, v in {**(values or {}), **more}.items()))

    def close(self) -> None:
        self._progress.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def default_progress_bar(max_steps: int, accelerator: object = None) -> ProgressBar:
    """A bar with `update(n)`, `write(text)` and `close()`. Only the main process shows it."""
    return ProgressBar(max_steps, disable=not Ranks(accelerator).is_main)


def suppress_verbose_logging() -> None:
    for library in ("accelerate", "deepspeed", "jax"):
        logging.getLogger(library).setLevel(logging.WARNING)


def calculate_vectorized_scores(
    rewards: ArrayLike,
    terminations: ArrayLike,
    include_unterminated: bool = False,
    only_first_episode: bool = True,
) -> list[float]:
    """Episodes' returns, from [environments, steps]. A row without an end counts as one episode."""
    scores = []
    for row, ends in zip(np.asarray(rewards), np.asarray(terminations), strict=True):
        *ended, rest = np.split(row, np.flatnonzero(ends) + 1)
        episodes = [*ended, rest] if not ended or (include_unterminated and len(rest)) else ended
        scores += [
            float(episode.sum()) for episode in episodes[: 1 if only_first_episode else None]
        ]
    return scores


def gather_tensor(tensor: torch.Tensor | float, accelerator: object) -> torch.Tensor:
    """Every process's, joined along the first axis."""
    own = torch.atleast_1d(torch.as_tensor(tensor)).detach()
    return torch.cat(Ranks(accelerator).each(own.cpu())).to(own.device)


def aggregate_metrics_across_gpus(
    accelerator: object, metric_tensor: torch.Tensor | float
) -> float:
    """The mean over all processes."""
    return gather_tensor(metric_tensor, accelerator).double().mean().item()


def print_hyperparams(pop: Sequence[Algorithm]) -> None:
    """One line for each member, with its mean fitness over the last five evaluations."""
    for member in pop:
        recent = member.fitness[-5:]
        fitness = f"{sum(recent) / len(recent):.2f}" if recent else "none yet"
        values = ", ".join(f"{name}={value}" for name, value in member.hyperparameters().items())
        print(f"Member {member.index}: fitness {fitness}; {values}")
