"""The figures of a generation that a dashboard plots."""

from agilerl.runs.journal import GenerationRow, MemberRow


def ranked_members(row: GenerationRow) -> list[MemberRow]:
    """The fittest first, and any that have diverged last. At least one has a fitness."""
    return sorted(row["members"], key=lambda m: (m["fitness"] is None, -(m["fitness"] or 0)))


def scalars(row: GenerationRow) -> dict[str, float]:
    best = ranked_members(row)[0]
    fitness = [member["fitness"] for member in row["members"] if member["fitness"] is not None]
    details = {"parameters": best["parameters"]} | best["hyperparameters"] | best["metrics"]
    scores = {"fitness/best": best["fitness"], "fitness/mean": sum(fitness) / len(fitness)}
    scores |= {f"parts/{name}": value for name, value in best.get("parts", {}).items()}
    found = {
        "generation": row["generation"],
        "evaluation_steps": row["evaluation_steps"],
        "updates": row["updates"],
        **(scores if best.get("evaluated", True) else {}),
        **{f"best/{name}": value for name, value in details.items()},
        "champion/score": row["champion"]["score"] if row["champion"] else None,
    }
    return {name: value for name, value in found.items() if isinstance(value, int | float)}
