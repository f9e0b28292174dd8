"""Text, tables and manifests as people save them."""

import datetime
import gzip
import random
import re
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from gymnasium import spaces

from agilerl.data.datasets import read_dataset
from agilerl.plugin_api import UsageError, read_table, read_text
from agilerl.runs import yaml as _yaml

ROWS = [["Oslo", "12", "1.5"], ["Lyon", "30", "2.25"], ["Bern", "8", "3"]]
HEAD, BODY = "town,km,price\n", "".join(",".join(row) + "\n" for row in ROWS)


def write(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def table(path, **options):
    path = write("t.csv", path) if "\n" in str(path) else path
    _, header, rows = read_table(path, lambda cells: "km" in cells, **options)
    return header, [cells for _, cells in rows]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "old" else "visible"
        for row in rows:
            sheet.append([cell[0] if isinstance(cell, tuple) else cell for cell in row])
            for place, cell in enumerate(row, 1):
                if isinstance(cell, tuple):
                    sheet.cell(sheet.max_row, place).number_format = cell[1]
    book.save("t.xlsx")
    return Path("t.xlsx")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_texts_with_few_accents_are_read_back(encoding):
    rng = random.Random(0)
    words = ["€", "5 €", "£3", "é", "Größe", "año", "Ærø", "“so”", "it\u2019s", "°C", "™", "Œuf"]
    words += ["\x1b[32mgreen", "padded\0", '<meta charset="koi8-r">']
    words += [] if encoding == "cp1252" else ["Łódź", "да", "東京", "😀"]
    for _ in range(100):
        text = "a,b\r\n" * rng.choice([1, 40]) + " ".join(rng.sample(words, rng.randint(1, 3)))
        assert read_text(write("t.txt", text.encode(encoding))) == text


def test_a_short_file_takes_little_memory():
    path = write("t.txt", "a,b")
    read_text(path)
    tracemalloc.start()
    read_text(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


def test_only_a_guess_at_the_encoding_is_announced(caplog):
    assert read_text(write("t.gz", gzip.compress("thé".encode()))) == "thé" and not caplog.text
    read_text(write("t.txt", "un décor".encode("cp1252")))
    assert "read as Windows-1252. If 'décor' is not" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b".encode("utf-16-le"), "byte-order mark. Save it as UTF-8"),
        (b"a" * 11, "over 10 bytes"),
    ],
)
def test_what_is_not_text_or_is_too_large_is_refused(content, message):
    with pytest.raises(UsageError, match=message):
        read_text(write("t.txt", content), most=10)


@pytest.mark.parametrize(
    ("text", "left_out"),
    [
        (HEAD + ",km,EUR\n" + BODY, "row 2 (units: 'km')"),
        (HEAD + "[name],[furlongs],\n" + BODY, "row 2 (units: '[name]')"),
        (HEAD + "---,---,---\n" + BODY, "row 2 (units"),
        (HEAD + BODY + "Grand Total:,50,6.75\n", "row 5 (a total: 'Grand Total:')"),
        (HEAD + BODY + "Summe,50,\n\nAverage,16.7,2.25\n", "row 7 (a total: 'Average')"),
        (HEAD + BODY.replace("Bern", "North Total,42,3.75\nBern"), "row 4 (a total"),
        (HEAD + BODY.replace("Bern", "Subtotal,,\nBern"), "row 4 (a total"),
        (HEAD + BODY + "All three trips,50,6.75\n", "row 5 (a total"),
        (HEAD + BODY + "Source: the atlas\n", "row 5 (a note"),
        (HEAD + BODY + "\nAll by road\nAsk Kim\n", "row 6 (a note: 'All by road'), row 7"),
        ("```csv\n" + HEAD + BODY + "```\n", "row 6 (a note"),
    ],
)
def test_rows_that_are_not_data_are_left_out_and_named(text, left_out, caplog):
    assert table(text) == (["town", "km", "price"], ROWS) and left_out in caplog.text
    assert len(table(text, every_row=True)[1]) > 3


@pytest.mark.parametrize(
    "body",
    [
        BODY + "Total of 20 and 30,50,1\n",
        "Rome,far,dear\n" + BODY,
        "Rome,unknown,n/a\n" + BODY * 2,
        BODY + "mean,gemein,\n",
        BODY + "4,5,average\n",
        "Total,1,1\n" + BODY + "Total,7,2\n",
        BODY + "A question with no answer\n",
        "Capital?,Paris,\n" + BODY,
        "m,3,4\n" + BODY,
        "[a],[b],\n[a longer list than any unit would be],[c],\n",
    ],
)
def test_data_that_resembles_them_stays(body, caplog):
    assert table(HEAD + body)[1] == [line.split(",") for line in body.splitlines()]
    assert not caplog.text


DEPTHS = "town,km\n", "".join(f"well {letter},{3 * n + 2}\n" for n, letter in enumerate("abcdefg"))


@pytest.mark.parametrize(
    ("above", "below", "stays"),
    [
        (",fathoms\n", "", False),
        ("Unit:,mmol/L\n", "", False),
        ("Total,77\n", "", False),
        ("", "Total,77\nMin,2\nMedian,11\nMax:,20\nCount,7\n", False),
        ("", "Total,=SUM(B2:B8)\n", False),
        ("", "Total: 7 wells,\n", False),
        ("", "(7 rows),\nEnd of report,\n", False),
        ("Symbol of the metre?,m\n", "", True),
        ("Total,30\n", "", True),
        ("", "Max,19\n", True),
        ("", "Total recall,1990\n", True),
    ],
)
def test_a_summary_is_checked_against_the_rows(above, below, stays):
    head, body = DEPTHS
    wanted = above + body + below if stays else body
    assert table(head + above + body + below)[1] == [r.split(",") for r in wanted.splitlines()]


def test_units_in_any_words_are_known_by_the_figures_below():
    assert table(HEAD + "place,as the crow flies,crowns\n" + BODY * 2)[1] == ROWS * 2


def test_no_row_of_a_random_table_is_lost():
    rng = random.Random(0)
    for _ in range(200):
        width, size = rng.randint(1, 2), rng.choice([2, 3, 100])
        rows = [
            [rng.choice(["a", "m", "sum it"]), *(str(rng.randrange(size)) for _ in range(width))]
            for _ in range(rng.randint(2, 30))
        ]
        text = "\n".join(map(",".join, [["town", "km", "n"][: width + 1], *rows]))
        assert table(text)[1] == rows


def test_a_workbook_shows_its_cells_as_a_spreadsheet_does():
    cells = {
        "007": (7, "000"),
        "3.10": (3.1, "0.00"),
        "3.14159": (3.14159, "0.00"),
        "12.5%": (0.125, "0%"),
        "0.3": 0.1 + 0.2,
        "0.00001": 1e-5,
        "-1200": (-1200.0, "#,##0.00"),
        "TRUE": True,
        "2024-01-31": datetime.date(2024, 1, 31),
        "2024-01-31 08:30:00": datetime.datetime(2024, 1, 31, 8, 30),
        "26:05:00": datetime.timedelta(hours=26, minutes=5),
        " 1,5 ": " 1,5 ",
    }
    rows = [["Trips"], [], [None, "km"], *([None, cell] for cell in cells.values())]
    path = workbook(notes=[["About"], ["a", "b"]], old=[["x", "km"], [1, 2]], trips=rows)
    assert table(path) == (["", "km"], [["", text] for text in cells])


def test_a_workbook_that_leaves_doubt_is_refused():
    rows = [["town", "km"], ["Oslo", 1], ["Lyon", 2]]
    assert len(table(workbook(a=[*rows, ["Total", "=SUM(B2:B3)"]]))[1]) == 2
    with pytest.raises(UsageError, match=r"formula in cell B4 of t\.xlsx has no stored result"):
        table(workbook(a=[*rows, ["Bern", "=B2*2"]]))
    with pytest.raises(UsageError, match=r"Several sheets .* 'may', 'june'"):
        table(workbook(may=rows, june=rows))
    with zipfile.ZipFile("t.xlsx", "w") as archive:
        archive.writestr("other.txt", "")
    with pytest.raises(UsageError, match=r"Cannot read t\.xlsx as an \.xlsx workbook"):
        table(Path("t.xlsx"))


def test_a_summary_sheet_gives_way_to_the_data(caplog):
    rows = [["town", "km"], *([f"stop {letter}", 4] for letter in "abcdefghijkl")]
    assert len(table(workbook(pivot=[["km", "towns"], [4, 12]], data=rows))[1]) == 12
    assert "Sheet 'data' of t.xlsx is read, and not 'pivot'" in caplog.text
    with pytest.raises(UsageError, match="Several sheets"):
        table(workbook(may=rows, june=rows[:2]))


def test_a_manifest_has_the_numbers_that_were_typed():
    text = "a: 1e-3\nb: 010\nc: 12:30\nd: '1e5'\ne: [0, -2.5, 0.5, 1_000, 0x10]\n"
    expected = {"a": 0.001, "b": "010", "c": "12:30", "d": "1e5", "e": [0, -2.5, 0.5, 1000, 16]}
    assert _yaml.read(write("m.yaml", text.encode("utf-16"))) == expected
    assert _yaml.read(write("m.json", '{\n\t"a": 1e-05\n}')) == {"a": 0.00001}
    assert _yaml.read(write("config.yaml", "format: 1\nlabel: 1e5\n"))["label"] == "1e5"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a:\n  b:\xa01\n  c: 2\n", "Line 2 has a no-break space"),
        ("a:\n\tb: 1\n", "Line 2 has a tab"),
        ("```yaml\na: 1\n```\n", "Line 1 is a code fence"),
    ],
)
def test_a_pasted_manifest_is_told_what_is_wrong(text, cause):
    with pytest.raises(UsageError, match=cause):
        _yaml.read(write("m.yaml", text))


def dataset(source):
    source = write("steps.csv", source) if isinstance(source, str) else source
    return read_dataset(source, spaces.Box(-9, 9, (2,)), spaces.Discrete(2))


@pytest.mark.parametrize(
    "text",
    [
        "obs_1,obs_0,action,reward,done,who\n-2,0.5,1,-1.5,0,a\n4,3,0,2,1,b\n",
        "Log\nObs[1];Obs[2];Act;Reward;Done\n0,5;\u22122;1;(1,5);FALSE\n3;4;0;2;TRUE\nTotal;;;0,5;",
        'state,action,reward,done\n[ 0.5 -2. ],1,-1.5,False\n"[3, 4]",0,2,True\n',
        'state,action,reward,done\n"(0.5, -2)",1,1.5-,no\n"(3, 4)",0,2,yes\n',
    ],
)
def test_logged_steps_read_as_their_arrays(text):
    arrays = {"obs": [[0.5, -2], [3, 4]], "acts": [1, 0], "rews": [-1.5, 2], "dones": [0, 1]}
    read = dataset(text)
    assert read.fingerprint == dataset({k: np.array(v) for k, v in arrays.items()}).fingerprint
    assert read.returns == [0.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("obs0,obs2,act,reward,done\n1,2,0,1,1\n", "count up from 0 or 1"),
        ("obs0;obs1;act;reward;done\n1;2;0;1,250;1\n", "'1,250' in row 2, column `reward`, may"),
        ("obs,act,reward,done\n[1 2],0,1,0\n[1],0,1,1\n", "row 3, column `obs`, does not list 2"),
        ("obs0,obs1,act,reward,done\n1,,0,1,1\n", "'' in row 2, column `obs1`, is not a number"),
    ],
)
def test_doubtful_steps_are_refused(text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        dataset(text)
