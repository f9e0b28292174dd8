"""The figures of a generation that a dashboard plots."""

from collections.abc import Mapping
from typing import Any


def best_member(event: Mapping[str, Any]) -> Mapping[str, Any]:
    """A generation is recorded only if some member has a fitness."""
    healthy = (member for member in event["members"] if member["fitness"] is not None)
    return max(healthy, key=lambda member: member["fitness"])


def scalars(event: Mapping[str, Any]) -> dict[str, float]:
    best = best_member(event)
    fitness = [member["fitness"] for member in event["members"] if member["fitness"] is not None]
    found = {key: event[key] for key in ("generation", "evaluation_steps", "updates")}
    found |= {"fitness/best": best["fitness"], "fitness/mean": sum(fitness) / len(fitness)}
    found |= {f"parts/{name}": value for name, value in best.get("parts", {}).items()}
    own = {"parameters": best["parameters"]} | best["hyperparameters"] | best["metrics"]
    found |= {f"best/{name}": value for name, value in own.items()}
    if event["champion"]:
        found["champion/score"] = event["champion"]["score"]
    return {name: value for name, value in found.items() if isinstance(value, int | float)}
