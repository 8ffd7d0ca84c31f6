"""Imports pyarrow, which is optional."""

from typing import Any

from sslrun.errors import UserError, brief


def pyarrow() -> Any:
    """Return the module with its Parquet reader, or raise a UserError that says how to install it."""
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(
            f"Parquet files need pyarrow, which cannot be imported ({brief(error)}).\n"
            "Run: pip install 'sslrun[parquet]'"
        ) from None
    return pyarrow
