"""A progress bar for hand-written loops."""

from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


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

    def set_postfix(self, values: dict[str, Any] | None = None, **more: Any) -> None:
        self.set_postfix_str(", ".join(f"{k}={v}" for k, v in {**(values or {}), **more}.items()))

    def close(self) -> None:
        self._progress.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
