"""Lays the rows out for the console, and says of each run whether it has beaten its start."""

from sslrun.commands.compare.rows import Row
from sslrun.evaluation.headline import Headline
from sslrun.evaluation.tables import aligned

_OPENINGS = {
    "better": "is better than its start",
    "worse": "is WORSE than its start",
    "no measurable change": "shows no measurable change from its start",
    None: "differs from its start, by a score that allows no test",
}


def report(rows: list[Row], headline: Headline) -> str:
    shown = []
    for row in rows:
        shown.append(row)
        if "start" in row:
            untrained = "error" not in row["start"] and row["start"]["config"]["model"]["weights"] is None
            shown.append(row["start"] | {"model": "  its start, untrained" if untrained else "  its start"})
    titles = ["model", headline.title, "against first", "parameters", "pixels", "images/s"]
    lines = aligned([titles, *(_cells(row, headline) for row in shown)]).split("\n")
    for number, row in enumerate(shown, start=1):
        if "error" in row:
            width = max(len(titles[0]), *(len(_label(other)) for other in shown))
            lines[number] = f"{_label(row).ljust(width)}   failed: {_cause(row['error'])}"
    verdicts = [_verdict(row) for row in rows if "against_start" in row]
    return "\n".join([*lines, "", *_caveats(rows), *verdicts]).rstrip()


def _caveats(rows: list[Row]) -> list[str]:
    """Return the caveats of the scores: once if all models share one, and otherwise each with its model."""
    scored = [row for row in rows if "error" not in row]
    if len({row["caveat"] for row in scored}) == 1 and scored[0]["caveat"]:
        return [scored[0]["caveat"]]
    return [f"{_label(row)}: {row['caveat']}" for row in scored if row["caveat"]]


def _label(row: Row) -> str:
    """Return the model's name on one line."""
    return row["model"] if row["model"].isprintable() else repr(row["model"])


def _cells(row: Row, headline: Headline) -> list[str]:
    if "error" in row:
        return [_label(row), "", "", "", "", ""]
    against_first = ""
    if "against_first" in row:
        against_first = _signed(row["against_first"])
    return [
        _label(row),
        _with_error(f"{row[headline.key]:.2f}", row["standard_error"]),
        against_first,
        f"{row['parameters'] / 1e6:.1f}M" if row["parameters"] >= 1e6 else f"{row['parameters']:,}",
        str(row["size"]),
        f"{row['images_per_second']:,.0f}" if row["images_per_second"] >= 100 else f"{row['images_per_second']:.3g}",
    ]


def _with_error(figure: str, standard_error: float | None) -> str:
    if standard_error is None:
        return figure
    return f"{figure} +- {standard_error:.2f}"


def _signed(paired: dict) -> str:
    return _with_error(f"{paired['difference']:+.2f}", paired["standard_error"])


def _cause(error: str) -> str:
    """Return the line of a message that says why, which in a traceback is the last."""
    lines = error.strip().split("\n")
    if "Traceback (most recent call last):" in lines:
        return lines[-1]
    return lines[0]


def _verdict(row: Row) -> str:
    paired = row["against_start"]
    text = f"{_label(row)} {_OPENINGS[paired['verdict']]}: {_signed(paired)}"
    if paired["p"] is not None:
        text += f", p = {paired['p']:.2g}"
    return " ".join([f"{text}.", row["start"].get("doubt", "")]).rstrip()
