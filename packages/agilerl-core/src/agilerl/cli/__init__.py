"""The `agilerl` command. It imports torch only when it must train or evaluate."""

import gc
import sys

import click

from agilerl.cli.commands import command
from agilerl.errors import RunError, UsageError
from agilerl.training.clock import counting


def main(arguments: list[str] | None = None) -> None:
    """Exit with 2 for a user's mistake, 1 for a fault, 130 after Ctrl-C, and 143 after SIGTERM."""
    gc.set_threshold(20_000)  # at the usual 700, collecting is an eighth of torch's import
    try:
        with counting():  # imports are part of a budget of time
            command.main(arguments, prog_name="agilerl", standalone_mode=False)
    except (UsageError, RunError) as error:
        click.echo("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]), err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
