"""What a hand-written loop prints: a progress bar, and its members' hyperparameters."""

from collections.abc import Mapping, Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from agilerl.protocols import Algorithm


class ProgressBar:
    """It has the methods of tqdm that training scripts call."""

    def __init__(self, total: int) -> None:
        self.n, self.total = 0, total
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            *columns,
            TextColumn("{task.fields[postfix]}", markup=False),
            console=Console(stderr=True),
            redirect_stdout=Console().is_terminal,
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


def default_progress_bar(max_steps: int) -> ProgressBar:
    """A bar with `update(n)`, `write(text)` and `close()`."""
    return ProgressBar(max_steps)


def print_hyperparams(pop: Sequence[Algorithm]) -> None:
    """One line for each member, with its mean fitness over the last five evaluations."""
    for member in pop:
        recent = member.fitness[-5:]
        fitness = f"{sum(recent) / len(recent):.2f}" if recent else "none yet"
        values = ", ".join(f"{name}={value}" for name, value in member.hyperparameters().items())
        print(f"Member {member.index}: fitness {fitness}; {values}")
