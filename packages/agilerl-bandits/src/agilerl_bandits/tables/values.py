"""What one cell may mean: a gap, a number with either decimal mark, a date, or a category."""

import datetime
import decimal
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import dateutil.parser

_GAPS = {"", "?", "na", "n/a", "n.a.", "nan", "null", "<na>", "nat", "#n/a", "#nv", "\\n"}
_NUMERIC_GAPS = _GAPS | {"none", "nil", "missing", "unknown", "-", "--", "\u2013", "\u2014", "."}
_SPREADSHEET_ERROR = re.compile(r"#[\w/]+[!?]")
_MONEY = re.compile(r"[a-z]{0,2}[$€£¥₹]|usd|eur|gbp|chf|jpy|rs\.?|kr\.?", re.IGNORECASE)
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?)\s?(?P<money>{_MONEY.pattern})?\s*(?P<inner>-?)"
    r"(?P<digits>[\d.,]+(?:[\s'\u2019]\d[\d.,]*)*)(?:(?<=[.,])-|e(?P<power>[-+]?\d{1,4}))?"
    r"\s?(?P<unit>[%$€£¥₹]|(?:°|[^\W\d_])[^\d]{0,19}(?:(?<=m)[23])?)?",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"(\d{1,4}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
_DIGITS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?P<group>[{other}\s'\u2019])(?:\d{{2,3}}(?P=group))*\d{{3}})"
        rf"(?:[{mark}](\d*))?"
    )
    for mark, other in (".,", ",.")
}
_DAY_AND_MONTH = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|(?<!\.)\d\d|(?<=\d\d\.\d\d\.)\d\d)\b")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_OTHER_DATE = re.compile(
    rf"\d{{4}}([-/.])\d\d?\1\d\d?(?!\d)|(19|20)\d\d-(0[1-9]|1[0-2])$"
    rf"|([a-z]+,? )?(\d\d?(st|nd|rd|th|\.)?[- ]{_MONTH}[- ,]+\d\d"
    rf"|{_MONTH} \d\d?(st|nd|rd|th)?,? \d{{4}})",
    re.IGNORECASE,
)
_TRUTH = {"true": "1", "false": "0", "1": "true", "0": "false"}
_PLAIN_SIGNS = str.maketrans("\u2212\uff0d\uff0e\uff0c", "--.,")
_EPOCH = datetime.datetime(1970, 1, 1)


class _Calendar(dateutil.parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """As spreadsheets read a year of two digits. dateutil's own rule moves with the clock."""
        return year if century_specified or year > 99 else year + (2000 if year < 30 else 1900)


_DATES = dateutil.parser.parser(_Calendar())


class Number(NamedTuple):
    """A cell's value if its decimal mark is a point, and if it is a comma; NaN if it cannot be."""

    point: float
    comma: float
    unit: str = ""

    @property
    def point_is_mark(self) -> bool | None:
        """None if it fits either mark."""
        return math.isnan(self.comma) if math.isnan(self.point + self.comma) else None

    def read(self, mark: str) -> float:
        """With this mark, unless it fits only the other."""
        first, second = (self.comma, self.point) if mark == "comma" else (self.point, self.comma)
        return second if math.isnan(first) else first

    def fits(self, unit: str) -> bool:
        """In a column of that unit, only a zero or a sum of money may stand without it."""
        bare = not self.unit and (self.read("point") == 0 or bool(_MONEY.fullmatch(unit)))
        return bare or self.unit == unit


def normalized(text: object) -> str:
    """For comparing names and categories, whatever their case, width and spacing."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).casefold().split())


def is_gap(cell: object, among_numbers: bool = False) -> bool:
    if not isinstance(cell, str):
        return False
    gaps = _NUMERIC_GAPS if among_numbers else _GAPS
    return cell.casefold() in gaps or bool(cell[0] == "#" and _SPREADSHEET_ERROR.fullmatch(cell))


def as_number(cell: object) -> Number | None:
    """As in -1,234.5, 1.234,5, 1 234, 1e-3, (12), 12%, $12, 12 kg and 12:30."""
    if isinstance(cell, str) and len(cell) < 16 and cell.isdecimal():  # a fast path
        return Number(count := float(cell), count)
    if isinstance(cell, datetime.timedelta):
        return Number(hours := cell / datetime.timedelta(hours=1), hours)
    cell = cell.isoformat() if isinstance(cell, datetime.time) else cell
    if isinstance(cell, int | float | decimal.Decimal) and not isinstance(cell, bool):
        return Number(float(cell), float(cell)) if abs(float(cell)) < 1e300 else None
    if not isinstance(cell, str) or len(cell) > 400:
        return None
    if ":" in cell and (clock := _CLOCK.fullmatch(cell)):
        hours = sum(float(part or 0) / 60**i for i, part in enumerate(clock.groups()))
        return Number(hours, hours)
    if cell.endswith((")", '"')):  # an accountant's minus, and a spreadsheet's way to keep zeros
        cell = re.sub(r'^="(.*)"$', r"\1", re.sub(r"^(\D*)\((.*)\)$", r"-\1\2", cell))
    match = _NUMBER.fullmatch(cell if cell.isascii() else cell.translate(_PLAIN_SIGNS))
    if not match:
        return None
    sign, unit = "-" * ("-" in match["sign"] + match["inner"]), match["unit"] or ""
    power = int(match["power"] or 0) - 2 * (unit == "%")
    values = []
    for pattern in _DIGITS.values():
        parts = pattern.fullmatch(match["digits"])
        whole, fraction = (re.sub(r"\D", "", parts[1]), parts[3] or "") if parts else ("", "")
        value = float(f"{sign}{whole}.{fraction}e{power}") if whole or fraction else math.nan
        values.append(value if abs(value) < 1e300 else math.nan)
    if all(map(math.isnan, values)):
        return None
    return Number(
        values[0], values[1], re.sub(r"(?<=\w\w)s$", "", normalized((match["money"] or "") + unit))
    )


def day_first(cell: object) -> bool | None:
    """Whether a date such as 31/1/2024 shows that its day comes first. Dots always do."""
    match = isinstance(cell, str) and _DAY_AND_MONTH.match(cell)
    if not match:
        return None
    if int(match[3]) > 12:
        return False
    return True if int(match[1]) > 12 or match[2] == "." else None


def as_days(cell: object, order: str | None) -> float | None:
    """Since 1970, if it is a date. NaN if it would be one in either `order`, and that is None."""
    if isinstance(cell, str):
        parts = _DAY_AND_MONTH.match(cell)
        if len(cell) > 60 or not (parts or _OTHER_DATE.match(cell)):
            return None
        first = day_first(cell)
        undecided = parts and first is None and int(parts[1]) != int(parts[3])
        text = cell
        try:
            cell = datetime.datetime.fromisoformat(text)
        except ValueError:
            try:
                first = bool(parts) and (order == "dmy" if first is None else first)
                cell = _DATES.parse(text, _EPOCH, dayfirst=first)
                cell.utcoffset()  # a range of times may have passed for an impossible one
            except (ValueError, OverflowError):
                return None
        if undecided and order is None:
            return math.nan
    if not isinstance(cell, datetime.date):
        return None
    moment = datetime.datetime(*cell.timetuple()[:6])
    offset = cell.utcoffset() if isinstance(cell, datetime.datetime) else None
    return (moment - _EPOCH - (offset or datetime.timedelta())) / datetime.timedelta(days=1)


def as_category(cell: object, mark: str = "point", keep_zeros: bool = True) -> str:
    """One text for all spellings of a category: 2, 2.0 and 2,0 agree, as do "Red." and RED.

    With `keep_zeros`, trailing zeros count, since version 3.10 is not 3.1.
    """
    number = as_number(cell)
    if not number or number.unit or re.match(r"0\d|\d{16}|\d+:", str(cell)):  # 007 is a code
        return normalized(cell).rstrip(".\0") or normalized(cell)
    text = f"{number.read(mark):.15g}"
    written = str(cell).replace(",", ".")
    return written if keep_zeros and "." in text and written.rstrip("0") == text else text


def other_spellings(categories: Sequence[str]) -> dict[str, int]:
    """Their indices by what other programs turn them into: 7 for 007, 3.1 for 3.10, 1 for true."""
    found = {}
    for index, text in enumerate(categories):
        if text in _TRUTH:
            found[_TRUTH[text]] = index
        if text.isdecimal() and len(text) < 100:
            found.setdefault(str(int(text)), index)
        elif re.fullmatch(r"-?\d+\.\d+0", text):
            found[text.rstrip("0")] = index
    taken = set(categories)
    return {text: index for text, index in found.items() if text not in taken}
