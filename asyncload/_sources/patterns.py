"""The syntax of globs: `*`, `?`, `[a-z]`, `**`, `{a,b}` and `{000..123}`."""

import re
from collections.abc import Iterable

MAX_EXPANSIONS = 1_000_000

_WILDCARD = re.compile(r"[*?]|\[[!^]?+[^/][^\]/]*\]")
_TOKEN = re.compile(rf"(?:^|(?<=/))\*\*/(?:\*\*/)*|\*+|{_WILDCARD.pattern}|.", re.DOTALL)
_RANGE = re.compile(r"([0-9]{1,18})\.\.([0-9]{1,18})(?:\.\.([1-9][0-9]{0,17}))?")
_BRACE = re.compile(r"[{},]")


def expand(pattern: str) -> list[str]:
    """Every pattern that the braces stand for. Braces that hold no comma or range are text."""
    done: list[str] = []
    rest = [pattern]
    while rest:
        text = rest.pop()
        group = _first_group(text)
        if group is None:
            done.append(text)
            continue
        start, end, choices = group
        _check_count(len(done) + len(rest) + len(choices))
        rest += [text[:start] + choice + text[end:] for choice in reversed(choices)]
    return list(dict.fromkeys(done))


def _check_count(count: int) -> None:
    if count > MAX_EXPANSIONS:
        raise ValueError(
            f"the pattern's braces stand for over {MAX_EXPANSIONS:,} names: use * in their place"
        )


def _first_group(text: str) -> tuple[int, int, list[str]] | None:
    """The first group of choices to close: where it starts and ends, and the choices."""
    open_groups: list[list[int]] = []
    for match in _BRACE.finditer(text):
        if match[0] == "{":
            open_groups.append([match.start()])
        elif open_groups:
            open_groups[-1].append(match.start())
            if match[0] == "}":
                cuts = open_groups.pop()
                choices = [text[cuts[i] + 1 : cuts[i + 1]] for i in range(len(cuts) - 1)]
                if len(choices) > 1 or (choices := _numbers(choices[0])):
                    return cuts[0], match.end(), choices
    return None


def _numbers(text: str) -> list[str]:
    if not (match := _RANGE.fullmatch(text)):
        return []
    ends = match[1], match[2]
    width = max(map(len, ends)) if any(len(end) > 1 and end[0] == "0" for end in ends) else 0
    first, last, step = int(ends[0]), int(ends[1]), int(match[3] or 1)
    numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    _check_count(len(numbers))
    return [str(number).zfill(width) for number in numbers]


def literal_start(pattern: str) -> str:
    """What comes before the first wildcard."""
    match = _WILDCARD.search(pattern)
    return pattern[: match.start()] if match else pattern


def matcher(patterns: Iterable[str]) -> re.Pattern[str]:
    """An expression whose `fullmatch` takes the paths that any of the patterns does."""
    return re.compile("|".join(_TOKEN.sub(_translate, text) for text in patterns), re.DOTALL)


def _translate(match: re.Match[str]) -> str:
    token = match[0]
    if token.startswith("**"):
        return "(?:.*/)?" if token.endswith("/") else ".*"
    if token in ("*", "?"):
        return "[^/]*" if token == "*" else "[^/]"
    if len(token) == 1:
        return re.escape(token)
    negated = token[1] in "!^"
    members = re.findall(r"(.)(?:-(.))?", token[1 + negated : -1], re.DOTALL)
    body = "".join(f"{re.escape(a)}-{re.escape(b or a)}" for a, b in members if a <= (b or a))
    if negated:
        return f"[^/{body}]"
    return f"(?!/)[{body}]" if body else "(?!)"
