"""Tables as people save them."""

import csv
import datetime
import gzip
import io
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import agilerl
from agilerl.plugin_api import UsageError
from agilerl.training.api import evaluate_run
from agilerl_bandits.tables import raw
from agilerl_bandits.tables.encoding import TableEncoding
from agilerl_bandits.tables.parsing import ParsedTable
from agilerl_bandits.tables.raw import read_raw_table
from agilerl_bandits.tables.values import as_category, as_days, as_number

HEADER = ["price", "colour", "share", "since", "member", "offer"]
ROWS = [
    [1234.5, "red", 0.25, datetime.date(2024, 1, 31), True, "A"],
    [20.0, "blue, dark", 0.5, datetime.date(2024, 2, 1), False, "B"],
    [None, "red", 0.125, datetime.date(2023, 12, 24), True, "A"],
    [-7.25, None, 1.0, None, False, "C"],
    [1000000.0, "blue, dark", 0.0, datetime.date(2024, 3, 4), True, "B"],
    [3.0, None, 0.75, datetime.date(2024, 3, 4), False, "C"],
]


def text(number=str, date=str, word=str, gap="", header=HEADER, **dialect):
    def spell(cell):
        kinds = {float: number, datetime.date: date}
        return gap if cell is None else kinds.get(type(cell), word)(cell)

    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *(map(spell, row) for row in ROWS)])
    return file.getvalue()


def german(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


def read(source, label="offer", **options):
    if isinstance(source, str) and "\n" in source:
        Path("table.csv").write_bytes(source.encode())
        source = "table.csv"
    return ParsedTable.of(read_raw_table(source, [label]), {"label": label, **options})


def encoded(source, **options):
    reading = read(source, **options)
    encoding = TableEncoding.fit(reading, np.arange(len(reading.arms)))
    return encoding.encode(reading.columns)[
        np.arange(len(reading.arms))
    ].tolist(), reading.arms.tolist()


def column(*cells, separator=";", **options):
    rows = "".join(f'"{cell}"{separator}{"ab"[i % 2]}\n' for i, cell in enumerate(cells))
    kind, own, _ = read(f"x{separator}offer\n{rows}", **options).columns["x"]
    return kind, own.values[own.codes].tolist()


SPELLINGS = {
    "spreadsheet": "\ufeffOffers, March;;;;;\r\n;;;;;\r\n\r\n"
    + text(german, lambda day: f"{day:%d.%m.%Y}", delimiter=";").replace("A\r\n", "A\r\n;;;;;\r\n"),
    "separator line": "sep=;\n" + text(lambda x: str(x).replace(".", ","), delimiter=";"),
    "tabs": text(delimiter="\t", lineterminator="\r") + "\n",
    "quoted": text(quoting=csv.QUOTE_ALL),
    "thousands": text(lambda x: f"{x:,}", lambda day: f"{day:%m/%d/%y}"),
    "spaces": text(lambda x: f" {german(x).replace('.', chr(0x202F))} ", delimiter="|"),
    "money": text(lambda x: f"(${-x})" if x < 0 else f"${x}", lambda day: f"{day:%B %d, %Y}"),
    "percent": text(lambda x: f"{100 * x}%", lambda day: f"{day:%d-%b-%y}"),
    "exponents": text(lambda x: f"{x:E}".replace("-7", "\u22127"), lambda day: f"{day}T00:00:00Z"),
    "capitals": text(
        word=lambda word: str(word).upper(), header=[f" {h.upper()} " for h in HEADER]
    ),
    "gaps": text(gap="#N/A", date=lambda day: f"{day:%d/%m/%Y}"),
    "empty columns": text().replace("\r\n", ",,\r\n"),
    "notes": text() + "Total,,2.625,,,sum\r\n\r\nExported by the shop\r\n",
    "joined": text().replace("A\r\n", "A\r\n" + ",".join(HEADER) + "\r\n"),
    "unlabelled": text().replace("A\r\n", "A\r\n5,green,1,,,\r\n", 1),
    "index": pd.DataFrame(ROWS, columns=HEADER).to_csv(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_export_reads_as_the_clean_file(spelling):
    assert encoded(SPELLINGS[spelling]) == encoded(text())


def test_typed_tables_and_other_files_read_as_the_clean_file():
    frame = pd.DataFrame(ROWS, columns=HEADER)
    frame.astype({"colour": "category", "since": "datetime64[s]"}).to_parquet("t.PARQUET")
    frame.to_csv("t.tsv", sep="\t", index=False)
    Path("t.csv.gz").write_bytes(gzip.compress(text().encode()))
    for source in (frame, frame.convert_dtypes(), "t.PARQUET", "t.tsv", "t.csv.gz"):
        assert encoded(source) == encoded(text())


def test_the_encoding_worked_out_by_hand():
    """x has mean 2 and deviation 1. Green occurs once, and so is no level."""
    rows, arms = encoded("x,c,offer\n1,red,10\n3,RED,9\n,green,9\n1,,10\n3,n/a,9.0\n")
    one = math.asinh(1)
    expected = [[-one, 0, 1, 0], [one, 0, 1, 0], [0, 1, 0, 0], [-one, 0, 0, 1], [one, 0, 0, 1]]
    assert np.array(rows) == pytest.approx(np.array(expected)) and arms == [1, 0, 0, 1, 0]


def test_a_wild_value_does_not_flatten_the_others():
    rows, _ = encoded(pd.DataFrame({"x": [1e200, *[1.0, 3.0] * 100], "offer": [0, 1, 2] * 67}))
    assert [row[0] for row in rows[:3]] == pytest.approx([6, -0.88, 0.88], abs=0.01)


@pytest.mark.parametrize("mark", [".", ","])
def test_any_spelling_of_a_number_is_read_back(mark):
    rng = np.random.default_rng(0)
    for _ in range(300):
        value = round(rng.normal() * 10.0 ** rng.integers(-2, 9), rng.integers(5))
        group = rng.choice(["", " ", "'", "\xa0", ",."[mark == ","]])
        cell = f"{value:,.4f}".translate({ord(","): group, ord("."): mark})
        assert as_number(cell)[mark == ","] == value, cell


@pytest.mark.parametrize(
    "cell", ["1.2.3", "1,2,3", "12-3", "A4", "e5", "-", ".", "inf", "1e999", "0x1F"]
)
def test_what_is_no_number(cell):
    assert as_number(cell) is None


def test_dates_and_categories():
    assert [as_days(cell, "mdy") for cell in ("1970-01-02", "1/2/1970 12:00", "2.1.1970")] == [
        1,
        1.5,
        1,
    ]
    assert as_days("1970-01-02T00:00+06:00", None) == 0.75
    assert [as_days(cell, "dmy") for cell in ("1.2.10", "May", "31/31/2020")] == [None] * 3
    assert list(map(as_category, ("2,0", 2.0, " Dark  RED", "007"))) == [
        "2",
        "2",
        "dark red",
        "007",
    ]


def test_a_category_is_one_however_it_is_typed():
    assert set(map(as_category, ("caf\xe9", "Cafe\u0301", "\uff23af\xe9", "caf\xe9."))) == {
        "caf\xe9"
    }


def test_what_decides_the_decimal_mark():
    assert column("1.234", "2.5") == ("number", [1.234, 2.5])
    assert column("1.234", "2,5") == ("number", [1234, 2.5])
    assert column("1.234", "12", separator=",") == ("number", [1.234, 12])
    assert column("1.234", "12", decimal="Comma") == ("number", [1234, 12])
    assert read("x;y;offer\n1.234;0,5;a\n2;1;b\n").columns["x"].column.values[0] == 1234
    assert column("12 kg", "13.5 kg", "0") == ("number", [12, 13.5, 0])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (("1 year", "25 years"), [1, 25]),
        (("33 m2", "4,5 m2"), [33, 4.5]),
        (("1585 sq ft", "7 sq ft"), [1585, 7]),
        (("Rs. 288", "12"), [288, 12]),
        (("163,- €", "1,50 €"), [163, 1.5]),
        (("$ (126.00)", "$ 3.50"), [-126, 3.5]),
        (("05:30", "17:00:36"), [5.5, 17.01]),
        (("02.01.70", "1970-02"), [1, 31]),
        (("12/31/29", "12/31/30"), [21914, -14246]),
    ],
)
def test_quantities_with_units_clocks_and_short_dates(cells, values):
    assert column(*cells)[1] == pytest.approx(values)


@pytest.mark.parametrize(
    "title", ["Offer", "OFFER;;", "Target;offer;", "Wine, offer, 2024", "A;B;2024"]
)
def test_a_title_is_not_the_header(title):
    table = "x;z;offer\n1;2;a\n3;5;b\n"
    assert encoded(f"{title}\n{table}") == encoded(table)


def test_doubts_are_voiced(caplog):
    assert column("1 kg", "2 lb", "3 g")[0] == "category" and "'x' has digits" in caplog.text
    assert column("02134", "10001")[0] == "category" and "codes such as '02134'" in caplog.text
    assert encoded("offer,x\na,1\nA,2\nb,3\nb Total,3\nb,1\nTotal (n=4),7\n")[1] == [0, 0, 1, 2, 1]
    assert "spelling of one: 'A'" in caplog.text and "mistake: 'b Total'" in caplog.text
    typed = pd.DataFrame(
        {"x": pd.Categorical([1, 2]), "t": pd.to_timedelta([1, 2], "h"), "offer": 1}
    )
    assert [own.kind for own in read(typed).columns.values()] == ["category", "number"]


def test_numbers_become_categories_only_on_request_or_with_a_notice(caplog):
    assert column("2", "1", "oops", categorical="X") == ("category", ["2", "1", "oops"])
    assert not caplog.text
    assert column(*["2", "4", "5more or so"] * 2)[0] == "category"
    assert "'x' has text among its numbers ('5more or so')" in caplog.text


def test_a_column_that_counts_the_rows_is_left_out(caplog):
    frame = pd.DataFrame({"n": range(5, 35), "x": [1, 2, 3] * 10, "offer": [0] * 15 + [1] * 15})
    assert list(read(frame).columns) == ["x"] and "'n' only numbers the rows" in caplog.text
    assert list(read(text(), ignore="price, SINCE").columns) == ["colour", "share", "member"]


@pytest.mark.parametrize(
    ("labels", "arms"),
    [
        (["10", "9.0", "9"], [9, 10]),
        (["No", "yes", "NO"], ["No", "yes"]),
        (["TRUE", "false", "NA"], [False, True]),
        (["NA", "EU", ""], ["EU", "NA"]),
        (["007", "7", "7"], ["007", "7"]),
    ],
)
def test_arms(labels, arms):
    found = read("x,offer\n" + "".join(f"1,{label}\n" for label in labels)).label.arms
    assert found == arms and list(map(type, found)) == list(map(type, arms))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("x;offer\n1.234;a\n5;b\n", {}, "'1.234' in row 2, column 'x' .* may be 1.234 or 1234"),
        ('x,offer\n"1,234",a\n5,b\n', {}, "may be 1234 or 1.234. Give --decimal"),
        ("x;offer\n1,5;a\n2,5;b\n3.5;b\n", {}, "'3.5' in row 4.* is not spelled as '1,5' is"),
        ("x;offer\n1,5;a\n2;b\n", {"decimal": "point"}, "spelled as comma, not point"),
        (
            "x,offer\n1.5,a\n2,b\n3,a\n4O.5,b\n",
            {},
            "'4O.5' in row 5.* not a number.* --categorical",
        ),
        ("x,offer\n1,a\ninf,b\n2,b\n", {}, "'inf' in row 3"),
        ("x,offer\n1 kg,a\n2 kg,b\n3 lb,a\n", {}, "'3 lb' in row 4.* another unit than 'kg'"),
        ("x,offer\n1/2/2024,a\n3/4/2024,b\n", {}, "day or its month first. Give --dates"),
        ("x,offer\n13/2/2024,a\n3/14/2024,b\n", {}, "is not spelled as"),
        ("x,offer\n950,a\n1.2K,b\n870,a\n", {}, "'1.2K' in row 3.* another unit"),
        ("x\toffer\n950\ta\n1.200\tb\n", {}, "may be 1.2 or 1200"),
        ("x,offer\n2024-01-15,a\n2024-01-15 22:00-24:00,b\n", {}, "row 3.* is not a date"),
        ("5.1,3.5,offer\n4.9,3,offer\n7,3,b\n", {}, "Put a header row above"),
        ("x offer\n1 a\n", {}, "needs a header row, with commas"),
        ("x,offer\n1,5,a\n", {}, "3 cells in row 2"),
        ("x,X,offer\n1,2,a\n1,3,b\n", {}, "Several columns"),
        ("x,y\n1,2\n", {}, "no column 'offer' for the label in table.csv, which has 'x', 'y'"),
        ("x,offer\n1,a\n2,b\n", {"ignore": "z"}, "no column 'z' for ignore"),
        ("x,offer\n1,a\n2,b\n", {"decimal": "coma"}, "Did you mean 'comma'"),
        ("x,offer\n", {}, "no rows"),
        ("\n", {}, "no rows"),
        ("x,offer\n1,\n2,\n", {}, "No row"),
        ("x,offer\n1,a\n2,a\n", {}, "Two arms"),
        ("x,offer\n1,a\n1,b\n", {}, "anything to learn"),
        ("x,offer\n" + "".join(f"1,{i}.5\n" for i in range(30)), {}, "like a measurement"),
        (pd.DataFrame({"x": [[1], [2]], "offer": [0, 1]}), {}, "not one value"),
    ],
)
def test_what_cannot_be_read_is_named(table, options, message):
    with pytest.raises(ValueError, match=message):
        encoded(table, **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.xls", b"PK", "Save it as .csv"),
        ("t.parquet", b"x,offer", "as Parquet"),
        ("t.csv.gz", b"x,offer", "Cannot read t.csv.gz"),
        ("t.csv", b"x,offer\n" + b"1,a\n" * 51, "over 100 cells"),
    ],
)
def test_a_file_that_cannot_be_opened_is_named(name, content, message, monkeypatch):
    monkeypatch.setattr(raw, "MAX_CELLS", 100)
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(name)


def test_any_damage_gives_a_table_or_our_error():
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(300):
        characters = list(SPELLINGS[rng.choice(list(SPELLINGS))])
        for place in rng.integers(len(characters), size=rng.integers(1, 4)):
            characters[place] = rng.choice(["", *',;.\n"-9e%/#: \0'])
        try:
            outcomes.add(bool(np.isfinite(encoded("".join(characters))[0]).all()))
        except UsageError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_saved_agent_takes_raw_rows_in_any_form():
    Path("t.csv").write_text(SPELLINGS["spreadsheet"], encoding="utf-8", newline="")
    options = {"label": "Offer", "held_out": 2, "steps": 4, "population": 1, "seed": 0}
    agent = agilerl.load(agilerl.train("NeuralUCB", "t.csv", **options, progress=False).out)
    frame = pd.DataFrame(ROWS, columns=HEADER)
    typed = {
        "PRICE": "1.234,5",
        "colour": " Red",
        "share": "25%",
        "since": "31.1.2024",
        "member": "true",
    }
    forms = [typed, ROWS[0][:-1], frame.iloc[0], frame[:1], next(frame.itertuples())]
    assert len({agent.encode(form).tobytes() for form in forms}) == 1
    assert agent.arms == ["A", "B", "C"] and agent.act(typed, [0, 0, 1]) == "C"
    assert agent.pull(typed | {"colour": "new", "PRICE": None}, [0, 1, 0]).arm == "B"
    for row, message in (
        ({"price": 1}, "The row has no"),
        (typed | {"PRICE": "cheap"}, "'price' must be a number, not 'cheap'"),
        ([1, 2], "5 values in this order"),
        (frame, "one row, not 6"),
    ):
        with pytest.raises(ValueError, match=message):
            agent.act(row)
    other = frame[HEADER[::-1]].assign(offer=agent.act(typed))[:1]
    assert agilerl.evaluate(agent, other).returns == [1]


def test_an_agent_reads_as_it_learned_to():
    rows = "900 kg\t02134\ttrue\t0\ta\n1.200 kg\t10001\tfalse\t1\tb\n"
    Path("t.tsv").write_text("load\tzip\tnew\tflag\toffer\n" + 5 * rows)
    options = {"decimal": "comma", "categorical": "zip", "population": 1, "progress": False}
    run = agilerl.train("NeuralUCB", "t.tsv", label="offer", steps=30, seed=0, **options)
    context = run.best.encode
    assert (context(["900 kg", "02134", "true", "0"]) == context([900, 2134, 1, False])).all()
    assert agilerl.evaluate(run.best, "t.tsv").returns == [1] * 10
    for row, message in ((["900 lb", 1, 1, 1], "the unit 'kg'"), ([1, [1], 1, 1], "one value")):
        with pytest.raises(ValueError, match=message):
            context(row)
    Path("t.tsv").write_text("load\tzip\tnew\tflag\toffer\n" + 6 * rows)
    with pytest.raises(ValueError, match="has changed since the run"):
        evaluate_run(run.out, None, None, 0)


def test_the_labels_may_be_a_file_of_their_own():
    frame = pd.DataFrame({"0": np.linspace(-1, 1, 40), "label": ["low"] * 20 + ["high"] * 20})
    frame.to_csv("whole.csv", index=False)
    frame[["0"]].to_csv("x.csv", index=False)
    frame["label"].rename("0").to_csv("y.csv")  # with row numbers, and a name that is taken
    options = {"steps": 60, "population": 1, "seed": 0, "engine": "plain", "progress": False}
    whole = agilerl.train("NeuralUCB", "whole.csv", label="label", **options)
    apart = agilerl.train("NeuralUCB", "x.csv", targets="y.csv", **options)
    assert apart.best.arms == whole.best.arms
    assert apart.best.fitness == whole.best.fitness
    assert evaluate_run(apart.out, None, None, 0).mean == whole.score
    Path("y.csv").write_text("Labels of May\n\n" + frame["label"].to_csv(index=False))
    joined = read_raw_table("x.csv", []).beside(read_raw_table("y.csv", [""])).columns[-1]
    assert (joined.name, list(joined.values[joined.codes])) == ("label", list(frame["label"]))
    frame["label"][:-1].to_csv("y.csv")
    with pytest.raises(UsageError, match=r"40 rows, but y\.csv has 39"):
        agilerl.train("NeuralUCB", "x.csv", targets="y.csv", **options)
