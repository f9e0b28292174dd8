"""How many of the rows a run learns from."""

import pytest
import yaml

import agilerl
import language
from agilerl.algorithms import SFT


def train(**options):
    unlike = [{"prompt": f"say {n}", "target": "z" * 20} for n in range(4)]  # so training harms
    data = {"test": unlike, "model": language.saved_model(), "seed": 0}
    return agilerl.train("SFT", language.rows(23), **data, population=2, progress=False, **options)


def test_by_default_every_member_learns_from_every_row(monkeypatch, caplog):
    monkeypatch.setattr(SFT, "schedule", (20, 8))
    asked, learn = {}, SFT.learn

    def watched(member, batch):
        asked.setdefault(member.index, set()).update(batch["prompt"])
        return learn(member, batch)

    monkeypatch.setattr(SFT, "learn", watched)
    run = train(selection="none", hyperparameters={"lr": 1e-3})
    assert run.steps == 46 and list(map(len, asked.values())) == [23, 23]
    assert "only" not in caplog.text
    assert yaml.safe_load((run.out / "config.yaml").read_text())["training"]["steps"] == 46


@pytest.mark.parametrize(
    ("options", "notice"),
    [
        ({"steps": 10}, "only 5 of the 23 rows. For all, leave steps out or give 46"),
        ({"steps": 46, "hyperparameters": {"lr": 1e-2}}, "of the 23 rows. No member that learned"),
    ],
)
def test_rows_that_the_champion_never_met_are_counted(options, notice, caplog):
    train(**options)
    assert notice in caplog.text
