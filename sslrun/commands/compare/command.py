"""`sslrun compare`: score several networks on the same images, and write one table."""

from collections.abc import Sequence
from pathlib import Path

from sslrun.commands.compare.config import CompareConfig, Comparison, parse_comparison
from sslrun.commands.evaluate import command as evaluate
from sslrun.config.schema import Values, defaults_of

DEFAULTS = evaluate.DEFAULTS | {"compare_defaults": {"compare": defaults_of(CompareConfig)}}


def parse(values: Values, typed_keys: Sequence[str] = ()) -> Comparison:
    """Return the final config, or raise a UserError. `typed_keys` are those that the user has overridden."""
    return parse_comparison(values, typed_keys)


def run(comparison: Comparison) -> Path:
    """Return the file with the rows. It is an error only if no model at all could be scored."""
    # This imports torch, for which help and the errors of `parse` should not wait.
    from sslrun.commands.compare.launcher import compare

    return compare(comparison)
