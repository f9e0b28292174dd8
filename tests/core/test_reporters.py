"""Callbacks, TensorBoard and the progress display."""

import datetime
import io
import os
import sys
from pathlib import Path

import pyte
import pytest
from rich.console import Console

import agilerl
from agilerl.cli import main
from agilerl.report.console import ConsoleReporter
from agilerl.runs.folder import RunFolder
from support import SMALL_RUN, Counter, assert_same_runs

SHORT = SMALL_RUN | {"training.evo_steps": 20, "learn_step": 8}
START = {"event": "start", "algorithm": "DQN", "task": "[bold]x[/bold]", "population": 20}
START |= {"budget": 900, "searched": ["gamma", "batch_size", "a_long_name_for_a_rate"]}


def train(out="run", steps=120, **options):
    options = {"population": 2, "seed": 0, "progress": False, "settings": SHORT} | options
    return agilerl.train("DQN", Counter, steps=steps, out=out, **options)


def generation(number):
    values = {"gamma": 0.99, "batch_size": 64, "a_long_name_for_a_rate": 0.00123456}
    members = [
        {"index": i, "fitness": 10.0 * i if i else None, "hyperparameters": values}
        | {"parameters": 1000 + i, "mut": "[red]head.add_node" if i == 19 else None, "metrics": {}}
        for i in range(20)
    ]
    totals = {"steps": 300 * number, "seconds": 2.0, "evaluation_steps": 0, "updates": 0}
    champion = {"score": 180.25, "generation": 1}
    row = {"event": "generation", "generation": number, "champion": champion}
    return row | totals | {"members": members}


class Recorder(list):
    record = list.append

    def close(self):
        self.append({"event": "closed"})


def test_a_function_gets_each_generation_and_an_object_every_row():
    rows, recorder = [], Recorder()
    run = train(callback=[rows.append, recorder])
    assert rows == run.journal and [row["steps"] for row in rows] == [40, 80, 120]
    assert recorder == [*RunFolder("run").journal, {"event": "closed"}]
    agilerl.resume("run", task=Counter, steps=160, callback=rows.append, progress=False)
    assert [row["generation"] for row in rows] == [1, 2, 3, 4]


def test_reporters_that_fail_or_meddle_change_nothing(caplog):
    def meddle(row):
        row["members"].clear()
        raise KeyError("wheel")

    class Broken(Recorder):
        def close(self):
            raise OSError("no network")

    rows = []
    train("calm")
    Path("file").touch()
    train(callback=[meddle, Broken(), rows.append], reporters={"tensorboard": {"log_dir": "file"}})
    assert_same_runs("calm", "run")
    assert [len(row["members"]) for row in rows] == [2, 2, 2]
    assert caplog.text.count("meddle failed, and the run goes on. KeyError: 'wheel'") == 1
    assert "no network" in caplog.text and "TensorBoardReporter failed" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"callback": 3}, "callback must be"),
        ({"callback": Recorder}, "callback must be"),
        ({"reporters": "tensorbord"}, "Did you mean 'tensorboard'"),
        ({"reporters": print}, "reporters must be"),
        ({"reporters": {"tensorboard": {"logdir": "a"}}}, "Did you mean 'log_dir'"),
    ],
)
def test_a_bad_reporter_is_refused_before_training(options, cause):
    with pytest.raises(ValueError, match=cause):
        train(**options)
    assert not Path("run").exists()


def read_board(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), purge_orphaned_data=True).Reload()


def test_tensorboard_reads_a_resumed_run_with_each_step_once():
    options = [f"--set={key}={value}" for key, value in SHORT.items()]
    command = "train DQN CartPole-v1 --steps 120 --population 2 --out run --reporter TensorBoard"
    main([*command.split(), *options])
    Path("run/checkpoints/generation-000003.safetensors").write_bytes(b"")
    main(["resume", "run", "--steps", "160"])
    board, rows = read_board("run/tensorboard"), RunFolder("run").journal.generations()
    best = [(row["steps"], max(m["fitness"] for m in row["members"])) for row in rows]
    assert [(e.step, e.value) for e in board.Scalars("fitness/best")] == best
    assert [step for step, _ in best] == [40, 80, 120, 160]
    assert {"best/lr", "champion/score", "champion/final_score"} <= set(board.Tags()["scalars"])


def test_tensorboard_shows_completions_as_text():
    from tensorboard.plugin_util import markdown_to_safe_html

    from agilerl.report.tensorboard import TensorBoardReporter

    reporter, row = TensorBoardReporter("board"), generation(1)
    row["members"][19]["metrics"] = {"samples": [{"completion": "a\n\n```\n![b](c) <i>*d*"}]}
    for event in (START | {"settings": {}}, row):
        reporter.record(event)
    reporter.close()
    (logged,) = read_board("board").Tensors("best/samples/text_summary")
    page = markdown_to_safe_html(logged.tensor_proto.string_val[0])
    assert "![b](c) &lt;i&gt;*d*" in page and page.count("<pre>") == 1


class Terminal(io.StringIO):
    def isatty(self):
        return True


def show(console):
    reporter = ConsoleReporter(console)
    for event in (START, generation(1), generation(2), generation(3)):
        reporter.record(event)
        if reporter._live:
            reporter._live.refresh()
    reporter.close()
    return console.file.getvalue()


@pytest.mark.parametrize(
    ("width", "height", "heading", "last"),
    [
        (120, 40, "member fitness gamma batch_size a_long_name_for_a_rate weights mutation", 4),
        (80, 24, "member fitness gamma batch_size weights mutation", 4),
        (40, 12, "member fitness weights mutation", 14),
        (28, 12, "member fitness weights", 15),
    ],
)
def test_the_live_table_fits_a_terminal_and_is_redrawn_in_place(width, height, heading, last):
    shown = show(Console(file=Terminal(), width=width, height=height, _environ={"TERM": "xterm"}))
    screen = pyte.HistoryScreen(width, height)
    pyte.Stream(screen).feed(shown.replace("\n", "\r\n"))
    above = ["".join(line[x].data for x in range(width)) for line in screen.history.top]
    lines = [" ".join(line.split()) for line in (*above, *screen.display) if line.strip()]
    assert "[bold]x[/bold]" in lines[0] and sum("generation" in line for line in lines) == 1
    assert "900/900 steps" in " ".join(lines) and "champion 180.2" in " ".join(lines)
    assert (
        lines[lines.index(heading) + 1].startswith("19 190.0") and lines[-1] == f"and {last} more"
    )
    assert ("[red]head.add_node" in shown) == (width >= 80)


def test_a_log_file_gets_plain_lines_even_if_colour_is_forced():
    shown = show(Console(file=io.StringIO(), width=20, _environ={"FORCE_COLOR": "1"}))
    assert shown.splitlines()[1:] == [
        f"generation {n}  {300 * n}/900 steps  2 s  best 190.0  champion 180.2 (gen. 1)"
        for n in (1, 2, 3)
    ]


def test_a_run_outlives_whoever_read_its_progress(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as pipe:
        monkeypatch.setattr(sys, "stderr", pipe)
        assert train(progress=True).steps == 120


@pytest.mark.slow
def test_a_notebook_has_one_table_that_is_updated_in_place():
    import nbformat
    from nbclient import NotebookClient

    call = f"agilerl.train('DQN', 'CartPole-v1', steps=120, population=2, settings={SHORT})"
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(f"import agilerl; {call};")])
    NotebookClient(book).execute()
    texts = [own.get("text") or own["data"]["text/plain"] for own in book.cells[0].outputs]
    (table,) = (text for text in texts if "fitness" in text)
    assert "120/120 steps" in table and "\x1b" not in table and len(texts) == 2


def test_secrets_stay_out_of_the_journal_and_what_is_made_of_it():
    def task(**config):
        return Counter()

    config = {"token": "KEY1", "server": [{"API_KEY": "KEY2"}], "pad_token": "<pad>"}
    settings = SHORT | {"environment.config": config | {"day": datetime.date(2020, 1, 2)}}
    agilerl.train("DQN", task, steps=40, population=2, settings=settings, out="run")
    hidden = {"token": "hidden", "server": [{"API_KEY": "hidden"}], "day": "2020-01-02"}
    assert (
        RunFolder("run").journal.events()[0]["settings"]["environment"]["config"] == config | hidden
    )
    assert RunFolder("run").read_manifest().environment.config["token"] == "KEY1"


def test_a_resumed_run_keeps_its_reporters_until_one_is_taken_away():
    train(steps=40, reporters={"tensorboard": {"log_dir": Path("board")}})
    for steps, reporters in ((80, "tensorboard"), (120, {"tensorboard": False})):
        agilerl.resume("run", task=Counter, steps=steps, reporters=reporters)
    assert [event.step for event in read_board("board").Scalars("fitness/best")] == [40, 80]
