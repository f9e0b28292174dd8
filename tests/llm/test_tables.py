import csv
import gzip
import json
import random
import socket
import subprocess
import sys
from pathlib import Path

import datasets
import huggingface_hub
import numpy as np
import pytest

from agilerl.plugin_api import UsageError
from agilerl_llm.data import tables
from agilerl_llm.data.tables import read_splits

ROWS = [{"question": "1, 2; 3?", "answer": "007"}, {"question": 'Say\n"é"', "answer": "NA"}]
CSV = 'question,answer\n"1, 2; 3?",007\n"Say\n""é""",NA\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    # pytest.fail passes through the `except Exception` around the usage counter of `datasets`.
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("used the network"))


def write(name, content):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(source, **options):
    return read_splits(source, ["question"], ["answer"], **options)


def rows(source, **options):
    train, held_out = read(source, **options)
    assert held_out is None
    return train.rows


@pytest.mark.parametrize(
    ("name", "content", "numbers"),
    [
        ("a [1]*.CSV", CSV, [2, 3]),
        ("a.csv", '\ufeff Question ;ANSWER\r\n"1, 2; 3?";007\r\n;\r\n"Say\n""é""";NA', [2, 4]),
        ("a.csv", "Sums, version 2\n\n" + CSV + ",\n", [4, 5]),
        ("a.csv", 'answer, question\n007, "1, 2; 3?"\nNA, "Say\n""é"""', [2, 3]),
        ("a.tsv", '\tquestion\tanswer\n0\t1, 2; 3?\t007\n1\t"Say\n""é"""\tNA\n', [2, 3]),
        ("a.csv", CSV.encode("cp1252"), [2, 3]),
        ("a.csv", CSV.replace("answer\n", "answer\n[text],[text]\n") + "Sum,7\n", [3, 4]),
        ("a.json", json.dumps(ROWS, ensure_ascii=False).encode("utf-16"), [1, 2]),
        ("a.csv", CSV.replace("007", " 007 "), [2, 3]),
        ("a.ndjson", "\ufeff" + JSONL.replace("\n", "\r\n\r\n"), [1, 3]),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0), [1, 2]),
        ("a.jsonl", json.dumps(ROWS, indent=1), [1, 2]),
        ("a.json", JSONL, [1, 2]),
        ("a.json", json.dumps({"version": 1, "data": ROWS}), [1, 2]),
        ("a.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}), [1, 2]),
    ],
)
def test_files_as_people_save_them(name, content, numbers):
    train, _ = read(write(name, content))
    assert (train.name, train.rows, train.numbers) == (name, ROWS, numbers)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\na,1\n1,000?,2\n", "3 cells in row 3 of a.csv, but 2"),
        ("a.csv", 'question,answer\na,1\n"b,2\nc,3\n', "quote is out of place in row 3 of a.csv"),
        ("a.csv", "answer,question\n1\n", "no value for 'question' in row 2 of a.csv"),
        ("a.csv", "Sums\ntext;kind\na;b\n", "has 'text', 'kind'.*--columns question=NAME"),
        ("a.csv", "text,kind\na,question\nb,remark\n", "no column 'question'.*'text', 'kind'"),
        ("a.csv", "question,question\na,b\n", "More than one column of a.csv"),
        ("a.csv", "question,answer\n", "no rows in a.csv"),
        ("a.csv", "", "no rows in a.csv"),
        ("a.jsonl", JSONL + '\n{"question": }', "Malformed JSON in line 4 of a.jsonl"),
        ("a.jsonl", JSONL + '{"question": NaN}', "no value for 'question' in line 3 of a.jsonl"),
        ("a.jsonl", JSONL + '"text"', "Expected named columns in line 3"),
        ("a.jsonl", '{"question": "\\ud83d"}', "half a character.*line 1"),
        ("a.jsonl", '{"question": ' + "9" * 5000 + "}", "line 1 of a.jsonl has too many digits"),
        ("a.jsonl", '{"question": ' + "[" * 150 + "]" * 150 + "}", "more than 100 deep in line 1"),
        ("a.json", "[" * 200_000, "more than 100 deep in a.json"),
        ("a.json", '[\n{"question": "a"}\n{}]', "Malformed JSON in line 3 of a.json"),
        ("a.json", '{"question": ["a", "b"], "answer": [1]}', "differ in length"),
        ("a.json", '{"question": {"0": "a"}}', 'orient="records"'),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists.*'train', 'test'"),
        ("a.parquet", CSV, "Cannot read a.parquet"),
        ("a.xlsx", CSV, "Cannot read a.xlsx as an .xlsx workbook"),
        ("a.doc", CSV, "suffix of a.doc is unknown"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_files_name_the_cause(name, content, message):
    with pytest.raises(UsageError, match=message):
        read(write(name, content))


@pytest.mark.parametrize("folder", [False, True])
def test_json_values_keep_their_types(folder):
    values = [1, 2.5, "x", "007", "null", "2024-01-01", 10**30, "", False, [{"a": 1}, {"b": 2}]]
    file = write("d/a.jsonl", "\n".join(json.dumps({"question": value}) for value in values))
    assert repr([row["question"] for row in rows("d" if folder else file)]) == repr(values)


def test_awkward_text_survives_every_format():
    rng = random.Random(0)
    pieces = [
        *",;\t|\"'\\\n\r #é😀\u2028\x85\ufeff",
        "\r\n",
        "007",
        "NA",
        "null",
        "1e5",
        "question",
    ]

    def text():
        return "".join(rng.choices(pieces, k=rng.randrange(6)))

    for _ in range(25):
        table = [{"question": text() + "?" + text(), "answer": text().strip(" ")} for _ in range(8)]
        for delimiter in ",;\t":
            with Path("a.csv").open("w", newline="", encoding="utf-8") as file:
                writer = csv.writer(file, delimiter=delimiter)
                writer.writerows([table[0], *(row.values() for row in table)])
            assert rows("a.csv") == table
        lines = [json.dumps(row, ensure_ascii=False) for row in table]
        assert rows(write("a.jsonl", "\n".join(lines))) == table
        assert rows(write("a.json", f"[{','.join(lines)}]")) == table
        dataset = datasets.Dataset.from_list(table)
        dataset.to_parquet("a [1].Parquet")
        assert rows("a [1].Parquet") == rows(dataset) == rows(table) == table


def test_a_long_cell_in_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("a.csv", f'question\n"{"x" * 2_000_000}"\n')
    assert rows(Path("~/a.csv")) == [{"question": "x" * 2_000_000}]


def test_columns_are_renamed_and_others_dropped():
    source = [{"Problem": "a", "question": "b", "answer": np.nan}, {"Problem": np.arange(2)}]
    assert rows(source, columns={"question": "problem"}) == [
        {"question": "a", "answer": None},
        {"question": [0, 1], "answer": None},
    ]
    assert rows([{"answer": "a"}], columns={"question": "answer"}) == [{"question": "a"}]
    twins = [{"Question": "a", "question": "b"}]
    assert rows(twins, columns={"question": "Question"}) == [{"question": "a"}]
    for columns, message in [
        (None, "More than one column"),
        ({"qestion": "Question"}, "qestion"),
        ({"answer": "gold"}, "no column 'gold'"),
    ]:
        with pytest.raises(UsageError, match=message):
            read(twins, columns=columns)


def test_other_columns_are_not_decoded():
    dataset = datasets.Dataset.from_list([{"question": 1, "photo": "missing.png"}])
    dataset = dataset.cast_column("photo", datasets.Image()).with_format("numpy")
    assert repr(rows(dataset)) == "[{'question': 1}]"


def test_rows_remember_where_they_came_from():
    table = read(write("a.jsonl", "\n" + JSONL))[0].take([1])
    assert (len(table), table.rows, table.where(0)) == (1, ROWS[1:], "line 3 of a.jsonl")
    assert read(ROWS, name="the training data")[0].where(1) == "row 2 of the training data"


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        (["validation", "test", "train"], ["train", "test"]),
        (["train", "dev"], ["train", "dev"]),
        (["train", "extra"], ["train"]),
        (["test"], ["test"]),
    ],
)
def test_the_held_out_split(splits, expected):
    parts = {split: datasets.Dataset.from_list([{"question": split}]) for split in splits}
    tables = filter(None, read(datasets.DatasetDict(parts)))
    assert [table.rows[0]["question"] for table in tables] == expected


@pytest.mark.parametrize("kind", ["csv", "parquet", "saved"])
def test_folders_are_read_quietly_and_afresh(kind, capfd):
    for table in (ROWS, ROWS[::-1]):
        parts = datasets.DatasetDict(
            train=datasets.Dataset.from_list(table), test=datasets.Dataset.from_list(table[:1])
        )
        if kind == "saved":
            parts.save_to_disk("d [1]")
        else:
            Path("d [1]").mkdir(exist_ok=True)
            for split, part in parts.items():
                getattr(part, f"to_{kind}")(f"{split}.{kind}")
                Path(f"{split}.{kind}").replace(f"d [1]/{split}.{kind}")
        capfd.readouterr()
        train, test = read("d [1]")
        assert (train.rows, test.rows, test.name) == (table, table[:1], "d [1] (test)")
        assert capfd.readouterr() == ("", "")
        assert datasets.is_progress_bar_enabled()


def test_a_subset_in_several_files():
    configs = [{"config_name": name, "data_files": f"{name}-*.csv"} for name in ("easy", "hard")]
    write("d/README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for name in ("easy-1", "hard-1", "hard-2"):
        write(f"d/{name}.csv", f"text\n{name}\n")
    found = rows("d", subset="hard", columns={"question": "text"})
    assert found == [{"question": "hard-1"}, {"question": "hard-2"}]
    with pytest.raises(UsageError, match=r"easy.*hard"):
        read("d")
    with pytest.raises(UsageError, match="no subsets in easy-1"):
        read("d/easy-1.csv", subset="easy")


def test_bad_sources_name_the_cause(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    dataset = datasets.Dataset.from_list(ROWS)
    for source, message in [
        ("data/sums.JSONL", "no such file"),
        (Path("owner/name"), "no such file"),
        ("json", "no such file"),
        ("owner/name", "owner/name, which is no file or folder here, from the Hugging Face hub"),
        ([], "no rows in the data"),
        (dataset.select([]), "no rows in the data"),
        (dataset.to_iterable_dataset(), "can be streamed"),
        (datasets.DatasetDict(a=dataset, b=dataset), "no 'train' split.*'a', 'b'"),
    ]:
        with pytest.raises(UsageError, match=message):
            read(source)


def test_limits_of_size(monkeypatch):
    with Path("big.csv").open("wb") as file:
        file.truncate(2**31 + 1)  # sparse
    with pytest.raises(UsageError, match="over 2 GiB"):
        read("big.csv")
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet("a.parquet")
    monkeypatch.setattr(tables, "MAX_ROWS", 1)
    for source in (ROWS, dataset, "a.parquet", write("a.csv", CSV)):
        with pytest.raises(UsageError, match="over 1 rows"):
            read(source)


def test_text_files_do_not_import_datasets():
    code = (
        "import sys; from agilerl_llm.data.tables import read_splits;"
        "read_splits(sys.argv[1], ['question']); assert 'datasets' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, write("a.csv", CSV)], check=True, timeout=60)
