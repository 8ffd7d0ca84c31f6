"""Leaves out the files and folders that `data.exclude` names."""

import re


class Exclusion:
    """Holds patterns with * and ?, between commas.

    A pattern without a slash matches a file or a folder at any depth. One with a slash starts where the names do.
    """

    def __init__(self, patterns: str | None) -> None:
        expressions = [_expression(pattern) for pattern in patterns_in(patterns)]
        self._expression = None
        if expressions:
            self._expression = re.compile(f"(?:{'|'.join(expressions)})(?:/|\\Z)")

    def matches(self, name: str) -> bool:
        """Return whether this relative path, or a folder on it, is left out."""
        return self._expression is not None and self._expression.search(name) is not None


def patterns_in(text: str | None) -> list[str]:
    patterns = (pattern.strip().replace("\\", "/").rstrip("/") for pattern in (text or "").split(","))
    return [pattern for pattern in patterns if pattern]


def pattern_for(name: str) -> str:
    """Return a pattern that matches this name, whose commas would otherwise end it."""
    return re.sub(r"[,\\]|^\s|\s$", "?", name)


def _expression(pattern: str) -> str:
    start = "^" if "/" in pattern else "(?:^|/)"
    pattern = re.sub(r"\*+", "*", pattern.removeprefix("./"))
    return start + re.escape(pattern).replace(r"\*", "[^/]*").replace(r"\?", "[^/]")
