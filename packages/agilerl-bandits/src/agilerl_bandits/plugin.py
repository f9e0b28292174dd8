"""What this plugin offers. Nothing heavy is imported until one of them is asked for."""

from agilerl.plugin_api import AlgorithmEntry, Entry, Option, hookimpl

REQUIRES_API = 2
_OPTIONS = tuple(
    Option(name, f"environment.config.{name}", text, data=True, lasting=lasting)
    for name, text, lasting in (
        ("label", "A table's column that names each row's right arm.", False),
        ("targets", "In place of label, a file with that column alone.", False),
        ("action", "A log's column that names the arm that was pulled.", False),
        ("reward", "A log's column with what that arm paid.", False),
        ("propensity", "A log's column with the probability that it was pulled.", False),
        ("ignore", "Columns to leave out, with commas between.", False),
        ("categorical", "Columns to read as categories, though they look numeric.", False),
        ("numeric", "Columns to read as numbers, though they look like ids or codes.", False),
        ("decimal", "point or comma, where the table leaves that open.", True),
        ("dates", "dmy or mdy, where the table leaves that open.", True),
        ("held_out", "How many rows to hold out, or what share.", False),
    )
)
_PATHS = {
    "algorithms.neural_ucb_bandit": "algorithms",
    "algorithms.neural_ts_bandit": "algorithms",
    "training.train_bandits": "compat",
    "wrappers.learning.BanditEnv": "compat:BanditEnv",
}


@hookimpl
def agilerl_algorithms() -> list[AlgorithmEntry]:
    return [
        AlgorithmEntry(
            name,
            f"agilerl_bandits.algorithms:{name}",
            summary=summary,
            population="agilerl_bandits.population:BanditPopulation",
            task_loader="bandit",
            options=_OPTIONS,
        )
        for name, summary in (
            ("NeuralUCB", "A contextual bandit that pulls by upper confidence bounds"),
            ("NeuralTS", "A contextual bandit that pulls by Thompson sampling"),
        )
    ]


@hookimpl
def agilerl_task_loaders() -> list[Entry]:
    return [Entry("bandit", "agilerl_bandits.tasks:load_task")]


@hookimpl
def agilerl_import_paths() -> list[Entry]:
    return [
        Entry(f"agilerl.{path}", f"agilerl_bandits.{target}") for path, target in _PATHS.items()
    ]
