"""Data that is read as it is needed, and epochs as a budget."""

import collections
import itertools
import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
import yaml

import agilerl
import language
from agilerl.algorithms import DPO, GRPO, SFT
from agilerl.runs.folder import RunFolder
from agilerl_llm.data import streams, tables
from agilerl_llm.training.task import load_task
from support import assert_same

ROWS = [{"prompt": f"say {n}", "completion": f"00{n}"} for n in range(50)]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(streams, "CHUNK", 10)


def loader(source, **config):
    agent = SFT(actor_network=language.model(), tokenizer=language.tokenizer())
    return load_task(source, {"config": config}).training_data(agent, 0, None, 0, 2)


def served(data, stop, start=0):
    found = []
    while start + len(found) < stop:
        found += data.rows_at(start + len(found), min(7, stop - start - len(found)))
    return [(row.values["prompt"], row.values["target"]) for row in found]


def train(source, **options):
    options = {"model": language.saved_model(), "population": 1, "seed": 0} | options
    return agilerl.train("SFT", source, progress=False, **options)


def stream(rows=ROWS):
    return datasets.Dataset.from_list(rows).to_iterable_dataset()


def write(name="rows.jsonl", rows=ROWS):
    Path(name).write_text("\n\n".join(map(json.dumps, rows)))
    return name


def test_each_epoch_has_every_row_once_and_none_that_is_held_out():
    data = loader(stream(ROWS + ROWS[:10]), held_out=4)
    held = {row.values["prompt"] for row in data.test_rows}
    expected = collections.Counter(r["prompt"] for r in ROWS + ROWS[:10] if r["prompt"] not in held)
    first, second = served(data, 52), served(data, 104, 52)
    assert len(held) == 4 and first != second
    for epoch in (first, second):
        assert collections.Counter(prompt for prompt, _ in epoch) == expected
    assert [data.epoch_at(position) for position in (51, 52, 104)] == [0, 1, 2]
    assert served(data, 30, 3) == first[3:30]  # those chunks have been let go


def test_every_kind_of_source_streams_the_same_rows():
    pd.DataFrame(ROWS).to_csv("[rows].csv", index=False)
    Path("folder").mkdir()
    pd.DataFrame(ROWS).to_parquet("folder/train.parquet")
    expected = served(loader(stream()), 60)
    for source in (write(), "[rows].csv", "folder/train.parquet", "folder"):
        assert served(loader(source, streaming=True), 60) == expected
    whole = loader(datasets.Dataset.from_list(ROWS), streaming=True)
    assert len(set(served(whole, 48))) == 48


def test_a_file_too_large_for_memory_is_streamed_covered_and_resumed_exactly(monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 100)
    monkeypatch.setattr(SFT, "schedule", (20, 8))
    whole = train(write(), settings={"training.evo_steps": 8})
    assert whole.steps == 48
    train("rows.jsonl", steps=32, settings={"training.evo_steps": 8}, out="part")
    resumed = agilerl.resume("part", epochs=1, progress=False)
    assert_same(*(RunFolder(run.out).read_checkpoint() for run in (whole, resumed)))


def test_an_endless_stream_is_read_only_as_far_as_needed(monkeypatch):
    def endless():
        for n in itertools.count():
            Path("reached").write_text(str(n))
            yield {"text": f"row {n}"}

    source = datasets.IterableDataset.from_generator(endless)
    assert train(source, steps=25).steps == 25
    assert int(Path("reached").read_text()) < 40
    monkeypatch.setattr(streams, "_COUNTED", 100)
    with pytest.raises(ValueError, match="Give steps"):
        train(source)


def test_a_bad_row_far_into_a_stream_is_named_and_the_run_goes_on_once_it_is_mended():
    write(rows=[*ROWS[:33], {"prompt": "say"}, *ROWS[34:]])
    with pytest.raises(ValueError, match="no value for 'completion' in row 34 of rows"):
        train("rows.jsonl", streaming=True, steps=40, out="run")
    write()
    assert agilerl.resume("run", progress=False).steps == 40


def test_epochs_are_a_budget():
    run = train(ROWS, epochs=0.5, population=2, out="run")
    assert (run.steps, run.generations) == (2 * 20, 5)
    assert (
        "epochs" not in yaml.safe_load(Path("run/config.yaml").read_text())["environment"]["config"]
    )
    assert agilerl.resume("run", task=ROWS, epochs="1", progress=False).steps == 2 * 40
    assert train(ROWS, epochs=1, population=None).steps == 40
    for options, message in [({"steps": 4, "epochs": 1}, "only one"), ({"epochs": 0}, "above 0")]:
        with pytest.raises(ValueError, match=message):
            train(ROWS, **options)


def test_nothing_beyond_the_budget_is_read():
    write(rows=[*ROWS[:10], {"prompt": "say"}])
    assert train("rows.jsonl", streaming=True, steps=8).steps == 8


def test_the_first_chunk_settles_the_layout():
    pairs = [{"chosen": f"say {n} yes", "rejected": f"say {n} no"} for n in range(10)]
    pairs += [{"chosen": "a", "rejected": "b"}] * 9 + [{"chosen": "so yes", "rejected": "so no"}]
    agent = DPO(actor_network=language.model(), tokenizer=language.tokenizer())
    data = load_task(stream(pairs), {}).training_data(agent, 0, None, 0, 2)
    assert [row.text for row in data.rows_at(8, 5)] == ["so"]


def test_rows_with_one_prompt_differ_by_their_other_columns():
    rows = [{"prompt": "play", "secret": n} for n in range(30)]
    agent = GRPO(actor_network=language.model(), tokenizer=language.tokenizer())
    config = {"reward": lambda completions, secret: secret}
    data = load_task(stream(rows), {"config": config}).training_data(agent, 0, None, 0, 2)
    found = [data.rows_at(position, 1)[0] for position in range(28)] + data.test_rows
    assert sorted(row.values["every column"]["secret"] for row in found) == list(range(30))
