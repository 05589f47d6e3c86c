"""Numbers as people and spreadsheets write them: `1,5`, `1 200.5`, `12 %` and `TRUE`."""

import re
from typing import Any, NamedTuple

_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_QUANTITY = re.compile(
    r"(?P<sign>[+-]?)(?P<currency>[$€£¥]?) ?(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)(?P<exponent>[eE][+-]?\d+)?"
    r" ?(?P<unit>[%°$€£¥]?(?:[^\W\d_][^\s\d]*\d?)?)"
)
_DIGITS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}([{other}' ]\d{{3}})+)([{mark}]\d*)?") for mark, other in (".,", ",.")
}


class Number(NamedTuple):
    by_mark: dict[str, float]  # Its value with each decimal mark that fits: `1,200` is 1200 or 1.2.
    unit: str = ""

    @property
    def is_clear(self) -> bool:
        return len(set(self.by_mark.values())) == 1

    def value(self, mark: str | None) -> float | None:
        """`mark` settles a doubt, where the number's column has one."""
        return next(iter(self.by_mark.values())) if self.is_clear else self.by_mark.get(mark or "")


def read_number(cell: Any) -> Number | None:
    if isinstance(cell, int | float):
        return Number(dict.fromkeys(".,", float(str(cell + 0))))  # By way of text, a huge integer is infinite.
    text = str(cell).replace("\u2212", "-").replace("\u2019", "'")
    if text.lower() in _TRUTHS:
        return read_number(_TRUTHS[text.lower()])
    if text.lower().lstrip("+-") in ("inf", "infinity"):
        return read_number(float("inf"))
    if not (found := _QUANTITY.fullmatch(text)):
        return None
    by_mark = {
        mark: float(
            found["sign"] + re.sub(rf"[^\d{mark}]", "", found["digits"]).replace(",", ".") + (found["exponent"] or "")
        )
        for mark, form in _DIGITS.items()
        if form.fullmatch(found["digits"])
    }
    return Number(by_mark, found["currency"] + found["unit"]) if by_mark else None


def decimal_mark(numbers: list[Number], texts: list[Any]) -> str | None:
    """The one that a column's clear numbers have. Without any, it is the point, unless a comma leaves a doubt."""
    marks = {mark for number in numbers if len(number.by_mark) == 1 for mark in number.by_mark}
    if not marks and not any("," in text for text in texts if isinstance(text, str)):
        return "."
    return marks.pop() if len(marks) == 1 else None
