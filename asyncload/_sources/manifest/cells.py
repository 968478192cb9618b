"""Decides whether a column of text holds numbers, truth values or text."""

import logging
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from asyncload._sources.manifest.arrow import first_bytes
from asyncload._sources.manifest.sheet import Data, Malformed, NumberStyle, Where

_SAMPLE = 1000
_GAPS = ["", "-", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N"]

_SIGN = r"[-+\x{2212}]?"
_WHOLE = r"(?:0|[1-9]\d*)"  # 007 is a name
_SPACES = r" '\x{a0}\x{202f}\x{2019}"


def _number(point: str, group: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+"
    digits = rf"(?:(?:{_WHOLE}|{grouped})(?:[{point}]\d*)?|[{point}]\d+)"
    return rf"^{_SIGN}(?:{digits}(?:[eE][-+]?\d+)?|(?i:inf))$"


_WITH_POINT = _number(".", "," + _SPACES)
_WITH_COMMA = _number(",", "." + _SPACES)
_THOUSANDS = r"^(?:[^.]*|-?[1-9]\d{0,2}\.\d{3})$"  # no point, or one as in 1.200
_THOUSANDS_OR_NOT = "a fraction or a number of thousands"
_ANY_NUMBER = f"{_WITH_POINT}|{_WITH_COMMA}"


def number_style(head: Data, delimiter: str) -> NumberStyle:
    """What the first rows of a file say about its numbers."""
    commas = delimiter != "," and re.search(rb"[;\t|]-?\d+,\d+[;\t|\r\n]", head)
    return NumberStyle(delimiter == ";", bool(commas))


def typed(cells: Any, name: str, style: NumberStyle, where: Where) -> Any:
    """The column as integers, floats or bools, with nulls for gaps, if every cell is one."""
    sample = _less_gaps(cells[:_SAMPLE]).drop_null()
    if len(sample) and pc.mean(_match(sample, f"{_ANY_NUMBER}|^(?i:true|false)$")).as_py() < 0.5:
        return cells
    like_thousands = _all(sample, _WITH_COMMA) and _first(_match(sample, r"\.")) >= 0
    doubtful = like_thousands and any(style)
    if like_thousands and not doubtful and _all(cells, _THOUSANDS) and not _all(sample, r"\."):
        row = _first(_match(cells, r"\."))
        raise _two_readings(name, cells[row].as_py(), where(row), _THOUSANDS_OR_NOT)
    if not doubtful and (plain := plain_numbers(cells)) is not None:
        return plain
    values = _less_gaps(cells)
    if values.null_count == len(values):
        return cells
    if _all(values, "^(?i:true|false)$"):
        return pc.equal(pc.utf8_lower(values), "true")
    if values.null_count and not doubtful and (plain := plain_numbers(values)) is not None:
        return plain
    point, comma = _all(values, _WITH_POINT), _all(values, _WITH_COMMA)
    if not (point or comma):
        _warn_if_nearly_numbers(values, name, where)
        return cells
    if _may_be_lists(values, name, where):
        return cells
    if point and comma and (row := _first(_match(values, "[.,]"))) >= 0:
        point = _first(_match(values, ",")) < 0
        if point:  # 1.200 among whole numbers, or beside 1,5, is likely to be thousands
            doubtful &= style.decimal_commas or not _all(values, r"\.")
        else:
            doubtful = not style.semicolons
        if doubtful:
            raise _two_readings(name, cells[row].as_py(), where(row), _THOUSANDS_OR_NOT)
    values = pc.replace_substring_regex(values, rf"^\+|[{',' if point else '.'}{_SPACES}]", "")
    values = pc.replace_substring(pc.replace_substring(values, ",", "."), "\u2212", "-")
    numbers = plain_numbers(values)
    return cells if numbers is None else numbers


def _may_be_lists(values: Any, name: str, where: Where) -> bool:
    """Whether cells such as `640 480` are to stay text. Beside plain numbers they are refused.

    Real thousands vary in their number of groups, or have a fraction somewhere.
    """
    triples = _all(values, r"^\d{3}([.,]\d{3}){2,}$") and not _all(values, r"\.\d*,|,\d*\.")
    spaced = _first(_match(values, " ")) >= 0 and _first(_match(values, "[.,]")) < 0
    if not (triples or spaced):
        return False
    row = _first(_match(values, "[ .,]"))
    if not (triples or _all(values, " ")):
        raise _two_readings(name, values[row].as_py(), where(row), "one number or a list of them")
    logging.getLogger("asyncload").warning(
        "The manifest's column %r is kept as text, though %r on %s may be one number. To read it "
        "so, open the file with pandas.read_csv, with thousands=, and pass the DataFrame.",
        *(name, values[row].as_py(), where(row)),
    )
    return True


def _two_readings(name: str, cell: str, line: str, readings: str) -> Malformed:
    return Malformed(
        f"{line}, column {name!r}: {cell!r} may be {readings}. To choose, open the file with "
        "pandas.read_csv, with thousands=, decimal= or dtype=, and pass the DataFrame"
    )


def plain_numbers(cells: Any) -> Any:
    """Cast the cells to numbers, or give None if that fails or loses anything.

    This is the usual case, and needs no regular expression.
    """
    for kind in pa.int64(), pa.float64():
        try:
            cells[:_SAMPLE].cast(kind)
            numbers = cells.cast(kind)
        except pa.ArrowInvalid:
            continue
        signed = False
        for first, after_zero in first_bytes(cells.drop_null()):
            if after_zero.translate(None, b".eE"):
                return None  # 007 or 0x1f
            signed |= b"+" in first
        if kind == pa.int64():
            return numbers
        if signed or pc.any(pc.is_nan(numbers)).as_py():
            return None
        if all(abs(end or 0) < 2.0**53 for end in pc.min_max(numbers).as_py().values()):
            return numbers
        # Ids that only look like floats: too many digits, or hexadecimal such as 12e4567.
        huge = cells.filter(pc.greater_equal(pc.abs(numbers), 2.0**53))
        return None if _first(_match(huge, r"^-?\d+([eE]\d+)?$")) >= 0 else numbers
    return None


def _warn_if_nearly_numbers(values: Any, name: str, where: Where) -> None:
    numeric = pc.or_(_match(values, _ANY_NUMBER), _match(values, r"^\d+$"))
    if pc.mean(numeric).as_py() >= 0.5 and (row := _first(pc.invert(numeric))) >= 0:
        logging.getLogger("asyncload").warning(
            "The manifest's column %r is read as text, because %s is not a number.",
            name,
            f"its cell on {where(row)}",
        )


def _less_gaps(cells: Any) -> Any:
    gaps = pc.is_in(cells, pa.array(_GAPS, cells.type))
    return pc.if_else(gaps, pa.scalar(None, cells.type), cells)


def _match(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, pattern)


def _all(cells: Any, pattern: str) -> bool:
    parts = cells[:_SAMPLE], cells
    return all(pc.all(_match(part, pattern), min_count=0).as_py() for part in parts)


def _first(mask: Any) -> int:
    return int(pc.index(mask, True).as_py()) if len(mask) else -1
