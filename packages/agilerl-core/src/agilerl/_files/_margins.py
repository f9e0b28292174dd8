"""The rows of a table that are not its data: units, totals, notes and a repeated header."""

import logging
import math
import re
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from agilerl._files._header import Row, Rows

_log = logging.getLogger("agilerl")
_NEAR, _BLOCK = 50, 5000
"""The rows that are looked at near either end, and the most that a subtotal is checked on."""
_ENOUGH = 6
"""The cells that it takes to know units or a total without a usual word."""
_FIGURE = re.compile(
    r"[-+\u2212(]?\s?[$€£¥₹]?\s?-?[.,]?\d[\d.,:\s'\u2019]{0,30}(e[-+]?\d+)?\)?\s?\D{0,4}", re.I
)
_NOTHING = re.compile(r"[-\u2013\u2014:]*|n/?a|#[\w/]+[!?]?|\?|nan|null|none|missing|unknown", re.I)
_TOTAL = re.compile(
    r"((grand|overall|sub)[- ]?)?(totals?|totale|totaal|sum|(gesamt|zwischen)?summe|gesamt"
    r"|(gesamt)?ergebnis|somme|suma|average|avg|mean|mittelwert|durchschnitt|moyenne|合计|合計|итого)"
    r"( général| general| \d{4})?[\s:.*]*(\(.*\))?",
    re.I,
)
_PART_TOTAL = re.compile(r"(\S+ ){0,3}(sub-?)?total:?|(sub-?)?total( \D+){1,3}", re.I)
_NOTE = re.compile(
    r"(sources?|notes?|quelle)\s*:|(exported|generated|printed) (on|at|by)\b|```$", re.I
)
_BRACKETS = re.compile(r"\(\D[^()]{0,24}\)|\[\D[^][]{0,24}\]")
_UNIT = re.compile(
    r"(in )?([$€£¥₹%‰#]|°[cf]?|usd|eur|gbp|chf|jpy|[kmcµμn]?(m[23²³]?|[gslwvaj]|wh|hz|pa)|[kmg]b"
    r"|t|h|d|y|in|ft|mi|oz|mph|rpm|ppm|bar|kcal|deg|percent|pcs|text|string|str|number|integer|int"
    r"|float|date|bool|yyyy-mm-dd|(point|pt|mark|year|yr|month|week|day|hour|hr|minute|min|second"
    r"|sec|mile|metre|meter|gram|lb|euro|dollar|unit|count|token|word)s?)(/\w{1,5})?",
    re.I,
)

_LeftOut = list[tuple[Row, str]]


def data_rows(header: list[str], rows: Rows, name: str) -> Rows:
    """A notice says which rows are left out, and why."""
    left_out: _LeftOut = []
    titles = _as_titles(header)
    # Files that have been joined repeat their header.
    rows = (r for r in rows if titles[0] not in r[1][0] or _as_titles(r[1]) != titles)
    if len(header) > 1:
        rows = _above_the_foot(_between_subtotals(_below_units(rows, left_out), left_out), left_out)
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


def _below_units(rows: Rows, left_out: _LeftOut) -> Rows:
    early = list(islice(rows, _NEAR))
    while len(early) > 1 and _is_units(early[0][1], [cells for _, cells in early[1:]]):
        left_out.append((early.pop(0), "units"))
    return chain(early, rows)


def _is_units(cells: list[str], below: Sequence[list[str]]) -> bool:
    """Units stand over figures, or are in brackets where the rows below are not."""
    own = dict(enumerate(map(str.strip, cells)))
    said = {place: cell for place, cell in own.items() if not _NOTHING.fullmatch(cell)}
    if not said:
        return not any(map(str.isalpha, "".join(cells)))  # dashes, for "no unit" or as a rule
    if any(map(_FIGURE.fullmatch, said.values())):
        return False
    columns = {place: _column(below, place) for place in own}
    figures = {p for p, column in columns.items() if column and all(map(_FIGURE.fullmatch, column))}
    over_figures = bool(figures & said.keys())
    if not all(_BRACKETS.fullmatch(cell) or _UNIT.fullmatch(cell) for cell in said.values()):
        # Any words will do if the row has no figure where the others have several.
        return over_figures and len(figures) > 1 and len(below) >= _ENOUGH
    return over_figures or any(
        _BRACKETS.fullmatch(cell) and columns[p] and all(c[0] != cell[0] for c in columns[p])
        for p, cell in said.items()
    )


def _between_subtotals(rows: Rows, left_out: _LeftOut) -> Rows:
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
        math.isclose(own, sum(map(_amount, _column(block, i))), rel_tol=1e-4)
        for i, own in enumerate(map(_amount, cells))
        if own
    ]
    return len(block) > 1 and 2 * sum(sums) > len(sums)


def _above_the_foot(rows: Rows, left_out: _LeftOut) -> Rows:
    last = deque(islice(rows, _NEAR))
    before: deque[Row] = deque(maxlen=_BLOCK)
    for row in rows:
        last.append(row)
        before.append(last.popleft())
        yield before[-1]
    while len(last) > 1:
        row = last.pop()
        # A word that the rows above have too is one of the data's categories.
        named = is_total(row[1]) and not any(_words(row[1])[0] in _words(own) for _, own in last)
        if named or _sums_up(row[1], [own for _, own in (*before, *last)]):
            left_out.append((row, "a total"))
        elif _is_note(row, list(last)):
            left_out.append((row, "a note"))
        else:
            last.append(row)
            break
    yield from last


def _sums_up(cells: list[str], above: Sequence[list[str]]) -> bool:
    """Whatever its words: whether most of its figures are sums, of too many terms to be chance."""
    figures = {place: own for place, own in enumerate(map(_amount, cells)) if own}
    sums = terms = 0
    for place, own in figures.items():
        if all(abs(_amount(cell)) < abs(own) for cell in _column(above[-_NEAR:], place)):
            column = list(filter(None, map(_amount, _column(above, place))))
            if math.isclose(own, sum(column), rel_tol=1e-6):
                sums, terms = sums + 1, terms + len(column)
    return 2 * sums > len(figures) and terms >= _ENOUGH


def _is_note(row: Row, above: list[Row]) -> bool:
    """A lone cell that reads like one, or that an empty row parts from a table with no others."""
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


def _column(rows: Iterable[list[str]], place: int) -> list[str]:
    return _filled(row[place] for row in rows if place < len(row))


def _words(cells: list[str]) -> list[str]:
    return [c for c in _filled(cells) if not (_FIGURE.fullmatch(c) or _NOTHING.fullmatch(c))]


def _amount(cell: str) -> float:
    """Roughly: the last point or comma is the decimal mark. Anything but a figure counts as 0."""
    if len(cell) > 40 or not _FIGURE.fullmatch(cell.strip()):
        return 0
    *groups, fraction = re.split(r"[.,]", re.sub(r"[^\d.,]", "", cell))
    size = float("".join(groups) + f".{fraction}0" if groups else fraction)
    return -size if re.match(r"\s*[-\u2212(]", cell) else size
