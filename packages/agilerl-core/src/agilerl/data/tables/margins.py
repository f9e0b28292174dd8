"""The rows of a table that are not its data: units, totals, notes and a repeated header."""

import logging
import math
import re
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

Row = tuple[int, list[str]]
"""A row's cells, after the number by which a spreadsheet shows it."""
Rows = Iterator[Row]

_log = logging.getLogger("agilerl")
_NEAR, _BLOCK = 50, 5000
"""The rows that are examined at either end, and the most that a subtotal is checked against."""
_MIN_ROWS = 6
"""The rows of evidence that it takes to recognise units or a total that has no usual label."""
_FIGURE = re.compile(
    r"[-+\u2212(]?\s?[$€£¥₹]?\s?-?[.,]?\d[\d.,:\s'\u2019]{0,30}(e[-+]?\d+)?\)?\s?\D{0,4}", re.I
)
_BLANK = re.compile(r"[-\u2013\u2014:]*|n/?a|#[\w/]+[!?]?|\?|nan|null|none|missing|unknown", re.I)
_TOTAL = re.compile(
    r"((grand|overall|sub)[- ]?)?(totals?|totale|totaal|sum|(gesamt|zwischen)?summe|gesamt"
    r"|(gesamt)?ergebnis|somme|suma|average|avg|mean|mittelwert|durchschnitt|moyenne|合计|合計|итого)"
    r"( général| general| \d{4})?[\s:.*]*(\(.*\))?",
    re.I,
)
_PART_TOTAL = re.compile(r"(\S+ ){0,3}(sub-?)?total:?|(sub-?)?total( \D+){1,3}", re.I)
_STATISTICS: dict[str, Callable[[list[float]], float]] = {
    **dict.fromkeys(("min", "minimum"), min),
    **dict.fromkeys(("max", "maximum"), max),
    "median": statistics.median,
}
_COUNT = re.compile(
    r"(?:count|anzahl|total(?: [a-z]+){0,3}|(?:number of )?(?:rows|records))\W+(\d+)(?: [a-z]+)?"
    r"|\(?(\d+) (?:rows|records|entries|items)(?: [a-z]+)?\)?",
    re.I,
)
_FORMULA = re.compile(r"=(sum|summe|subtotal|average|counta?)\(.*\)", re.I)
_NOTE = re.compile(
    r"(sources?|notes?|quelle)\s*:|(exported|generated|printed) (on|at|by)\b|```$"
    r"|\W*end of (report|file|data|table|export)\W*$",
    re.I,
)
_BRACKETS = re.compile(r"\(\D[^()]{0,24}\)|\[\D[^][]{0,24}\]")
_UNIT = re.compile(
    r"(in )?([$€£¥₹%‰#]|°[cf]?|usd|eur|gbp|chf|jpy|[kmcµμn]?(m[23²³]?|[gslwvaj]|wh|hz|pa)|[kmg]b"
    r"|t|h|d|y|in|ft|mi|oz|mph|rpm|ppm|bar|kcal|deg|percent|pcs|text|string|str|number|integer|int"
    r"|float|date|bool|yyyy-mm-dd|(point|pt|mark|year|yr|month|week|day|hour|hr|minute|min|second"
    r"|sec|mile|metre|meter|gram|lb|euro|dollar|unit|count|token|word)s?)(/\w{1,5})?",
    re.I,
)
_OVER_WORDS = re.compile(
    r"((free|plain)[- ])?text|(units?|einheit|unité|type|label|category|name|object):?", re.I
)
"""What a row of units may say over a column of text."""

_LeftOut = list[tuple[Row, str]]


def data_rows(header: list[str], rows: Rows, name: str) -> Rows:
    """A notice says which rows are left out, and why."""
    left_out: _LeftOut = []
    titles = _as_titles(header)
    # Files that have been joined repeat their header.
    rows = (r for r in rows if titles[0] not in r[1][0] or _as_titles(r[1]) != titles)
    if len(header) > 1:
        rows = _skip_trailing(_skip_subtotals(_skip_leading(rows, left_out), left_out), left_out)
    yield from rows
    if left_out:
        named = [f"row {n} ({kind}: {_filled(c)[0]!r:.40})" for (n, c), kind in sorted(left_out)]
        more = f", and {len(named) - 5:,} more" * (len(named) > 5)
        _log.warning("Left out of %s: %s%s.", name, ", ".join(named[:5]), more)


def is_total(cells: list[str]) -> bool:
    """Whether a row has a word for a total, and nothing else but figures."""
    words = _words(cells)
    if not words or not all(map(_TOTAL.fullmatch, words)):
        return False
    return words[0] == _filled(cells)[0] or "total" in words[0].lower()  # "average" may be a label


def _skip_leading(rows: Rows, left_out: _LeftOut) -> Rows:
    early = list(islice(rows, _NEAR))
    while len(early) > 1:
        first, *below = (cells for _, cells in early)
        if _is_leading_total(first, below):
            left_out.append((early.pop(0), "a total"))
        elif _is_units(first, below):
            left_out.append((early.pop(0), "units"))
        else:
            break
    return chain(early, rows)


def _is_leading_total(cells: list[str], below: Sequence[list[str]]) -> bool:
    """Only the first rows are at hand, so its figures must be at least their sums."""
    if not is_total(cells) or any(_words(cells)[0] in _words(other) for other in below):
        return False
    covers = [
        amount >= (1 - 1e-6) * sum(map(_amount, _column(below, index))) > 0
        for index, amount in enumerate(map(_amount, cells))
        if amount
    ]
    return len(below) >= _MIN_ROWS and 2 * sum(covers) > len(covers)


def _is_units(cells: list[str], below: Sequence[list[str]]) -> bool:
    """Units stand over figures, or are in brackets where the rows below are not."""
    labels = {
        index: cell
        for index, cell in enumerate(map(str.strip, cells))
        if not _BLANK.fullmatch(cell)
    }
    if not labels:
        return not any(map(str.isalpha, "".join(cells)))  # dashes, for "no unit" or as a rule
    if any(map(_FIGURE.fullmatch, labels.values())):
        return False
    columns = {
        p: [c for c in _column(below, p) if not _BLANK.fullmatch(c)] for p in range(len(cells))
    }
    figures = {p for p, column in columns.items() if column and all(map(_FIGURE.fullmatch, column))}
    over_figures = bool(figures & labels.keys())
    if odd := {p for p, c in labels.items() if not (_BRACKETS.fullmatch(c) or _UNIT.fullmatch(c))}:
        # Any words will do over several columns of figures, or over one if the rest is no data.
        bare = all(_OVER_WORDS.fullmatch(labels[index]) for index in odd - figures)
        return over_figures and (len(figures) > 1 or bare) and len(below) >= _MIN_ROWS
    return over_figures or any(
        _BRACKETS.fullmatch(cell) and columns[p] and all(c[0] != cell[0] for c in columns[p])
        for p, cell in labels.items()
    )


def _skip_subtotals(rows: Rows, left_out: _LeftOut) -> Rows:
    """Among data, a total is only taken for one if it is the sum of the rows since the last."""
    block: deque[list[str]] = deque(maxlen=_BLOCK)
    for row in rows:
        text = "".join(cells := row[1])
        words = _words(cells) if "otal" in text or "OTAL" in text or "umme" in text else ()
        if len(words) == 1 and (_TOTAL.fullmatch(words[0]) or _PART_TOTAL.fullmatch(words[0])):
            summed = _adds_up(cells, block) or words[0].lower() in ("subtotal", "sub-total")
            block.clear()
            if summed:
                left_out.append((row, "a total"))
                continue
        else:
            block.append(cells)
        yield row


def _adds_up(cells: list[str], block: Sequence[list[str]]) -> bool:
    """Whether most of a row's figures are the sums of those above them."""
    sums = [
        math.isclose(amount, sum(map(_amount, _column(block, i))), rel_tol=1e-4)
        for i, amount in enumerate(map(_amount, cells))
        if amount
    ]
    return len(block) > 1 and 2 * sum(sums) > len(sums)


def _skip_trailing(rows: Rows, left_out: _LeftOut) -> Rows:
    last = deque(islice(rows, _NEAR))
    before: deque[Row] = deque(maxlen=_BLOCK)
    for row in rows:
        last.append(row)
        before.append(last.popleft())
        yield before[-1]
    while len(last) > 1:
        row = last.pop()
        # A word that the rows above have too is one of the data's categories.
        named = is_total(row[1]) and not any(
            _words(row[1])[0] in _words(cells) for _, cells in last
        )
        above = [cells for _, cells in (*before, *last)]
        if named or _sums_up(row[1], above) or _is_statistic(row[1], above):
            left_out.append((row, "a total"))
        elif _is_note(row, list(last)):
            left_out.append((row, "a note"))
        else:
            last.append(row)
            break
    yield from last


def _sums_up(cells: list[str], above: Sequence[list[str]]) -> bool:
    """Whether most of a row's figures are sums of too many terms to be chance."""
    figures = {index: amount for index, amount in enumerate(map(_amount, cells)) if amount}
    sums = terms = 0
    for index, amount in figures.items():
        if all(abs(_amount(cell)) < abs(amount) for cell in _column(above[-_NEAR:], index)):
            column = list(filter(None, map(_amount, _column(above, index))))
            if math.isclose(amount, sum(column), rel_tol=1e-6):
                sums, terms = sums + 1, terms + len(column)
    return 2 * sums > len(figures) and terms >= _MIN_ROWS


def _is_statistic(cells: list[str], above: Sequence[list[str]]) -> bool:
    """Whether a row gives the true count, extreme or median of the rows. `Max` may be a name."""
    if not _may_be_statistic(cells):
        return False
    data = list(above)
    while data and (is_total(data[-1]) or _may_be_statistic(data[-1])):
        data.pop()
    if len(data) < _MIN_ROWS:
        return False
    if count := _count_in(cells):
        return count == len(data)
    statistic, right = _STATISTICS[_heading(cells)], []
    for index, cell in enumerate(cells):
        column = [_amount(text) for text in _column(data, index) if _FIGURE.fullmatch(text)]
        if column and _FIGURE.fullmatch(cell.strip()):
            right.append(math.isclose(_amount(cell), statistic(column), rel_tol=1e-3))
    return bool(right) and all(right)


def _may_be_statistic(cells: list[str]) -> bool:
    return bool(_count_in(cells)) or (_heading(cells) in _STATISTICS and len(_words(cells)) == 1)


def _count_in(cells: list[str]) -> int:
    match = _COUNT.fullmatch(" ".join(dict.fromkeys(_filled(cells)))[:200])
    return int(match[1] or match[2]) if match else 0


def _heading(cells: list[str]) -> str:
    return _filled(cells)[0].lower().rstrip(":.")


def _is_note(row: Row, above: list[Row]) -> bool:
    """A lone cell that reads like a note, or that an empty row separates from a full table."""
    if len(filled := _filled(row[1])) > 1:
        return False
    if _NOTE.match(filled[0]):
        return True
    table = above.copy()
    while table and (len(_filled(table[-1][1])) == 1 or is_total(table[-1][1])):
        table.pop()
    if len(table) < 2 or any(len(_filled(cells)) == 1 for _, cells in table):
        return False
    end = table[-1][0]
    return end - table[0][0] < len(table) and row[0] - end > len(above) - len(table) + 1


def _as_titles(cells: list[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff") for cell in cells]


def _filled(cells: Iterable[str]) -> list[str]:
    return list(filter(None, map(str.strip, cells)))


def _column(rows: Iterable[list[str]], index: int) -> list[str]:
    return _filled(row[index] for row in rows if index < len(row))


def _words(cells: list[str]) -> list[str]:
    others = (_FIGURE, _BLANK, _FORMULA)
    return [
        cell for cell in _filled(cells) if not any(pattern.fullmatch(cell) for pattern in others)
    ]


def _amount(cell: str) -> float:
    """Roughly: the last point or comma is the decimal mark. Anything but a figure counts as 0."""
    if len(cell) > 40 or not _FIGURE.fullmatch(cell.strip()):
        return 0
    *groups, fraction = re.split(r"[.,]", re.sub(r"[^\d.,]", "", cell))
    size = float("".join(groups) + f".{fraction}0" if groups else fraction)
    return -size if re.match(r"\s*[-\u2212(]", cell) else size
