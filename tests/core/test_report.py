"""report.html, as Chromium shows it."""

import copy
import json
import random
import re
from pathlib import Path

import pytest

import agilerl
import journals
from agilerl.cli import main
from agilerl.errors import UsageError
from agilerl.report import page as page_module
from agilerl.report.page.digest import describe_mutation
from agilerl.runs.folder import RunFolder
from support import ROOT, SMALL_RUN, Counter

HOSTILE = "</script><!--<img src=x><b>&lt;%{x}{{script}}"
ODD_VALUES = [None, True, -1, 0, 2.5, 1e308, 10**400, float("nan"), "", "\ud800", [], [[1]], {}]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    pytest.importorskip("selenium")
    import browser

    if not (browser.CHROMIUM and browser.DRIVER):
        pytest.skip("needs chromium and chromedriver")
    with browser.chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


def embedded(path):
    return json.loads(re.search(rb'application/json">([^<]*)<', Path(path).read_bytes())[1])


def train(task):
    options = {"steps": 120, "population": 2, "seed": 0, "engine": "plain", "progress": False}
    settings = SMALL_RUN | {"training.evo_steps": 20, "batch_size": 8, "learn_step": 8}
    return agilerl.train("DQN", task, out="run", settings=settings, **options)


def ys(chart):
    return {name: trace["y"] for name, trace in chart.items()}


def band(low, median, high, line):
    return {"lowest": low, "median": median, "highest": high, "champion's line": line}


def test_the_page_shows_the_values_worked_out_by_hand_and_words_stay_text(page):
    page.open(agilerl.write_report(journals.write("run", journals.three_generations(HOSTILE))))
    assert page.texts("h1") == [f"DQN on {HOSTILE} run"] and not page.texts(".notice")
    assert page.texts(".facts dd") == ["Solved", "8.25 ± 0.5", "900", "8.5 s", "3", "3"]

    by_steps, by_time = page.charts("fitness").values()
    expected = band([1, 4, 7], [2, 4.5, 7], [6, 5, 9], [6, 4, 9])
    expected |= {"champion's score": [5.5, 5.5, 8.5], "final score": [8.25]}
    assert ys(by_steps) == ys(by_time) == expected
    assert (by_steps["median"]["x"], by_time["median"]["x"]) == ([300, 600, 900], [2.5, 5, 7.5])
    assert "target, 8" in page.texts("#fitness .key")[0]

    # Member 3 takes the track of member 0, and member 4 that of member 2.
    line = page.charts("tree")[""]["champion's line"]
    assert (line["x"], line["y"]) == ([1, 2, None, 2, 3, None], [1, 0, None, 0, 2, None])
    assert page.hover("tree", 2, 0)[:3] == [
        "Member 3, a copy of member 1", "lr 0.2 → 0.4", f"{HOSTILE} null → {HOSTILE}"[:69] + "…",
    ]  # fmt: skip
    assert "fitness diverged, rank 3 of 3" in page.hover("tree", 2, 2)
    assert "fitness 7, rank 2 of 3, tied" in page.hover("tree", 3, 1)
    assert page.texts("#tree .annotation-text") == [HOSTILE[:19] + "…", "add_node"]

    assert "from member 1 through 2 mutations" in (story := page.texts("#line p")[0])
    assert "in 2 of 3 generations, and level in 1." in story
    grown = "actor.add_node (numb_new_nodes 5)\nweights 100 → 150"
    assert page.rows("#line table")[3][:5] == ["3", "4", grown, "9", "7"]

    searched = page.charts("hyperparameters")
    assert list(searched) == ["weights", "lr", HOSTILE]
    assert ys(searched["weights"]) == band([100] * 3, [100] * 3, [100, 100, 150], [100, 100, 150])
    assert ys(searched["lr"]) == band(
        [0.1, 0.2, 0.2], [0.2, 0.4, 0.4], [0.7, 0.7, 0.4], [0.2, 0.4, 0.4]
    )
    assert searched[HOSTILE]["champion's line"]["y"] == [1, 0, 0]
    assert {HOSTILE[:15] + "…", "null"} <= set(page.texts("#hyperparameters .ytick"))
    assert page.rows("#hyperparameters table")[1:] == [["n", "3"]]
    assert ys(page.charts("losses")["loss"]) == band(
        [10, 20, 20], [20, 30, 40], [30, 40, 50], [20, 40, 50]
    )
    assert page.charts("parts")[HOSTILE]["median"]["y"] == [4, 9, 14]
    total, each = (chart["regret"]["y"] for chart in page.charts("regret").values())
    assert (total, each) == ([0, 60, 90, 93], [0.2, 0.1, 0.01])

    assert page.texts("#samples pre") == [HOSTILE, f"1 {HOSTILE}", HOSTILE, f"4 {HOSTILE}"]
    page.find("#samples input").send_keys("\ue012")  # the left arrow
    assert page.texts("#samples pre")[3] == f"3 {HOSTILE}"
    assert not page.texts("main img, main b") and page.console() == page.requests() == []


def test_a_smaller_generation_leaves_tracks_empty(page):
    families = [[(0, None), (1, None), (2, None)], [(2, 2), (1, 1)], [(2, 2), (6, 2), (7, 2)]]
    rows = [
        journals.generation(n, (2, 1, 5), [journals.member(i, p, i, {"lr": 1}) for i, p in family])
        for n, family in enumerate(families, 1)
    ]
    page.open(agilerl.write_report(journals.write("run", [journals.start(3, ["lr"]), *rows])))
    members = page.charts("tree")[""]["members"]
    assert members["x"] == [1, 1, 1, 2, 2, 3, 3, 3] and members["y"] == [0, 1, 2, 1, 2, 0, 1, 2]
    assert "fitness 1, rank 2 of 2" in page.hover("tree", 2, 1)
    assert page.hover("tree", 3, 0)[0] == "Member 6, a copy of member 2"
    assert "diverged" not in page.texts("#tree .key")[0]


@pytest.mark.slow
def test_a_real_run_writes_its_page(page):
    run = train(Counter)
    page.open(run.out / "report.html")
    plotted = page.charts("fitness")["Against steps"]
    assert plotted["median"]["x"] == [row["steps"] for row in run.journal]
    assert plotted["median"]["y"] == [2] * run.generations and plotted["final score"]["y"] == [2]
    assert len(page.charts("tree")[""]["members"]["x"]) == 2 * run.generations
    assert page.hover("tree", 1, 1)[0] == "Member 1, of the first generation"
    assert "loss" in page.charts("losses") and "lr" in page.charts("hyperparameters")


def test_runs_are_compared(page, capsys):
    journals.write("a", journals.three_generations())
    _, *rows = journals.three_generations()[:3]
    start = journals.start(3, [], HOSTILE, seed=7)
    start["settings"]["reporters"] = {"wandb": {"api_key": "not-for-the-page"}}
    main(["report", "a", journals.write("<i>b", [start, *rows])])
    assert capsys.readouterr().out == "comparison.html\n"
    assert b"not-for-the-page" not in Path("comparison.html").read_bytes()

    page.open("comparison.html")
    assert ys(page.charts("fitness")["Against time"]) == {
        "a": [5.5, 5.5, 8.5], "a, median": [2, 4.5, 7], "a, final": [8.25],
        "&lt;i&gt;b": [5.5, 5.5], "&lt;i&gt;b, median": [2, 4.5],
    }  # fmt: skip
    assert [row[:6] for row in page.rows("#results table")[1:]] == [
        ["a", "DQN", "plain", "Solved", "8.25 ± 0.5", "900"],
        ["<i>b", "DQN", HOSTILE, "Not finished", "5.5 so far", "600"],
    ]
    assert [row[0] for row in page.rows("#settings table")[1:]] == [
        "training.target_score", "training.seed",
    ]  # fmt: skip
    assert "<i>b : 5.5" in page.hover("fitness", 600, 5.5)
    assert page.charts("regret")["In total"]["a"]["y"] == [0, 60, 90, 93]
    assert "may not compare" in page.texts(".notice")[0]


@pytest.mark.parametrize(("cost", "written"), [(0, [1, 4, 7]), (0.3, [1, 5])])
def test_refreshes_are_ten_seconds_apart_and_take_a_fiftieth_of_the_time(
    cost, written, monkeypatch
):
    """A generation takes 4 s. A write of 0.3 s must be followed by a pause of 15 s."""
    folder, now, seen, write = RunFolder("run"), [0], [], page_module.write_report

    def slowly(path):
        now[0] += cost
        seen.append(embedded(write(path))[0])

    folder.path.mkdir()
    monkeypatch.setattr(page_module, "monotonic", lambda: now[0])
    monkeypatch.setattr(page_module, "write_report", slowly)
    reporter = page_module.PageReporter(folder)
    for row in journals.evolved(4, 8):
        now[0] += 4
        folder.journal.record(row)
        reporter.record(row)
    reporter.close()
    assert [len(own["generation"]) for own in seen] == [*written, 8]
    assert [own["result"] is None for own in seen] == [True] * len(written) + [False]


def test_a_stopped_run_has_a_fresh_page_and_a_resume_completes_it():
    class Stopped(Counter):
        def step(self, action):
            if len(RunFolder("run").journal.generations()) == 2:
                assert embedded("run/report.html")[0]["generation"][0] == 1
                raise KeyboardInterrupt
            return super().step(action)

    with pytest.raises(KeyboardInterrupt):
        train(Stopped)
    (stopped,) = embedded("run/report.html")
    assert (stopped["generation"], stopped["result"]) == ([1, 2], None)
    run = agilerl.resume("run", task=Counter, steps=160, progress=False)
    (resumed,) = embedded("run/report.html")
    assert resumed["generation"] == list(range(1, run.generations + 1))
    assert (resumed["budget"], resumed["result"]["score"]) == (160, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "missing is not a run folder"),
        ("run " + "x" * 300, "is not a run folder"),
        ("run empty", "does not record the start of a run"),
        ("run --out run/journal.jsonl", "must end in .html"),
    ],
    ids=["missing", "long", "empty", "out"],
)
def test_mistakes_are_named(arguments, message, capsys):
    journals.write("run", journals.three_generations())
    journals.write("empty", [])
    with pytest.raises(SystemExit, match="2"):
        main(["report", *arguments.split()])
    assert message in capsys.readouterr().err and not list(Path().rglob("*.html"))


def test_folders_are_paths_and_those_of_one_name_are_told_apart():
    for folders in ([], None, [3]):
        with pytest.raises(UsageError, match="run folder"):
            agilerl.write_report(folders)
    Path("b").mkdir()
    folders = [journals.write(name, journals.three_generations()) for name in ("run", "b/run")]
    assert agilerl.write_report(map(Path, folders), "new/two.html") == Path("new/two.html")
    assert [run["name"] for run in embedded("new/two.html")] == ["run", str(Path("b/run"))]


def test_lists_nulls_among_numbers_and_a_count_named_samples():
    values = [{"betas": [0.9, beta], "clip": clip} for beta, clip in ((0.5, None), (0.7, 2))]
    members = [journals.member(i, None, i, own, samples=64) for i, own in enumerate(values)]
    rows = [journals.start(2, []), journals.generation(1, (1, 1, 1), members)]
    (run,) = embedded(agilerl.write_report(journals.write("run", rows)))
    betas, clip = run["evolved"]
    assert [metric["name"] for metric in run["metrics"]] == ["samples"] and not run["samples"]
    assert run["fixed"] == [["betas[0]", "0.9"]]
    assert (betas["name"], betas["band"]["median"], clip["band"]["low"]) == ("betas[1]", [0.6], [2])
    assert clip["choices"] == {"labels": ["a number", "null"], "counts": [[1], [1]], "line": [0]}


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"kind": "arch_mut", "skipped": True}, "arch_mut could not apply"),
        ({"kind": "arch_mut", "method": "cut", "arguments": {"units": [4, 9]}}, "cut (2 units)"),
        ({"kind": "act_mut", "activation": "ELU", "methods": []}, "activation → ELU"),
        ({"kind": "params_mut", "mutation_sd": 0.1}, "noise of 0.1 on the weights"),
        ({"kind": "shrink", "factor": 0.123456}, "shrink (factor 0.1235)"),
    ],
)
def test_a_mutation_in_words(record, text):
    assert describe_mutation(record) == [text]


def damaged_pages(count, seed):
    """Each journal has one value replaced or removed. A `UsageError` is the only other outcome."""
    rng = random.Random(seed)
    for _ in range(count):
        parent = rows = copy.deepcopy(journals.three_generations())
        while True:
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not (isinstance(parent[key], dict | list) and parent[key]) or rng.random() < 0.1:
                break
            parent = parent["members" if "members" in parent and rng.random() < 0.7 else key]
        if rng.random() < 0.2:
            del parent[key]
        else:
            parent[key] = rng.choice(ODD_VALUES)
        try:
            yield agilerl.write_report(journals.write("run", rows))
        except UsageError as error:
            assert "journal.jsonl" in str(error)


def test_a_damaged_journal_gives_a_page_or_a_usage_error():
    assert 10 < len(list(damaged_pages(80, seed=0))) < 70


@pytest.mark.slow
def test_the_page_may_request_nothing_and_run_no_other_script(page):
    page.open(agilerl.write_report(journals.write("run", journals.three_generations()[:1])))
    page.run("""document.body.innerHTML = '<img src="other.png" onerror="document.title = 1">'""")
    said = []
    page.wait(lambda: said.extend(page.console()) or len(said) >= 2)
    assert "img-src" in str(said) and "script-src" in str(said) and page.driver.title != "1"
    Path("other.html").write_text('<main aria-busy="false"><script>console.error("x")</script>')
    with pytest.raises(AssertionError):  # so the other tests would notice
        page.open("other.html")


@pytest.mark.slow
def test_the_page_of_a_damaged_journal_opens(page):
    for path in damaged_pages(24, seed=1):
        assert page.open(path).find("h1").is_displayed()


@pytest.mark.slow
@pytest.mark.parametrize("generations", [0, 1])
def test_an_unfinished_run_says_so(generations, page):
    journals.write("run", journals.three_generations()[: 1 + generations])
    page.open(agilerl.write_report("run"))
    assert "has not finished" in page.texts(".notice")[0]
    assert len(page.charts("fitness")) == 2 * generations


@pytest.mark.slow
def test_64_members_and_1000_generations(page):
    page.open(agilerl.write_report(journals.write("run", journals.evolved(64, 1000))))
    assert len(page.charts("fitness")["Against steps"]["median"]["y"]) == 1000
    for key, first in (("\ue011", 1), ("\ue010", 962)):  # Home and End
        page.find("#tree input").send_keys(key)
        shown = page.charts("tree")[""]["members"]["x"]
        assert (len(shown), min(shown)) == (64 * 39, first)
    assert "generation 1000" in page.hover("tree", 1000, 63)
    page.find("#tree select").send_keys("fitness")
    assert "best" not in page.texts("#tree .colorbar text") and page.console() == []


@pytest.mark.slow
def test_the_charts_of_a_large_team_are_drawn_on_request(page):
    own = journals.member(0, None, 1, {}) | {"parts": {f"agent_{i}": i for i in range(26)}}
    rows = [journals.start(1, []), journals.generation(1, (0, 1, 1), [own])]
    page.open(agilerl.write_report(journals.write("run", rows)))
    assert len(page.charts("parts")) == 24 and not page.texts("#tree")
    page.find("#parts button:not(.modebar-btn)").click()
    page.settle()
    assert ys(page.charts("parts")["agent_25"]) == {"the member": [25]}


@pytest.mark.slow
def test_a_team(page):
    pytest.importorskip("mpe2")
    task = "mpe2.simple_speaker_listener_v4"
    run = agilerl.train("MADDPG", task, steps=400, population=2, settings=SMALL_RUN, seed=0)
    page.open(run.out / "report.html")
    assert list(page.charts("parts")) == ["speaker_0", "listener_0"]
    assert set(page.charts("losses")) == {"actor_loss", "critic_loss"}


@pytest.mark.slow
def test_a_bandit(page):
    table = str(ROOT / "examples/bandits/offers.csv")
    run = agilerl.train("NeuralUCB", table, label="offer", steps=200, population=2, seed=0)
    regret = page.open(run.out / "report.html").charts("regret")["In total"]["regret"]["y"]
    assert regret[1:] == [row["members"][0]["metrics"]["population_regret"] for row in run.journal]


@pytest.mark.slow
def test_a_language_model(page):
    language = pytest.importorskip("language")
    options = {"model": language.saved_model(), "reward": language.digits, "seed": 0}
    short = {"steps": 32, "population": 2, "hyperparameters": {"max_output_tokens": 4}}
    run = agilerl.train("GRPO", language.rows(), **options, **short)
    (ancestor,) = (row for row in run.history[:2] if row["champion_line"])
    samples = run.journal[0]["members"][ancestor["member"]]["metrics"]["samples"]
    shown = page.open(run.out / "report.html").texts("#samples pre")
    assert {sample[key] for sample in samples for key in ("prompt", "completion")} <= set(shown)
