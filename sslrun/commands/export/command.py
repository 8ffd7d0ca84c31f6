"""`sslrun export`: load a network, write it for another library, and verify the file."""

import copy
import dataclasses
import logging
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sslrun.config.network import take_network
from sslrun.config.parse import absolute_path
from sslrun.config.schema import Values
from sslrun.config.validate import UnknownKey, checked
from sslrun.errors import UserError
from sslrun.settings import frozen_copy, rules_of
from sslrun.weights.config import ExportConfig, NetworkChoice

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportJob:
    network: NetworkChoice
    config: ExportConfig


@dataclass(frozen=True)
class Export:
    path: Path
    format: str
    code: str
    """The Python that loads the file without sslrun."""
    difference: float
    """The largest difference between that code's features and the network's, as a share of the largest feature."""
    warnings: tuple[str, ...] = ()

    def report(self) -> str:
        where = "in" if self.format == "transformers" else "beside"
        return (
            f"\n{self.code}\n"
            f"Wrote {self.path} for {self.format}; its preprocessing and this code are {where} it.\n"
            f"Verified: the code's features equal the network's to {self.difference:.1e} of the largest."
        )

    def announce(self) -> None:
        """Log the report and then the warnings, which would scroll out of sight above the code."""
        log.info(self.report())
        for warning in self.warnings:
            log.warning(warning)


def parse(values: Values, typed_keys: Sequence[str] = ()) -> ExportJob:
    """Return the final config, or raise a UserError."""
    values = copy.deepcopy(values)
    network = take_network(values, typed_keys)
    fields = {field.name: field for field in dataclasses.fields(ExportConfig)}
    for key in [*values, *(f"data.{name}" for name in values.get("data") or ())]:
        if key not in (*fields, "data", "seed"):
            raise UnknownKey(key, [*fields, "run.dir", "run.checkpoint", "data.size", "data.mean", "data.std"])
    if values.get("out") is None:
        raise UserError(
            "export needs a file to write.\nAdd out=backbone.safetensors, .pt or .onnx, or format=transformers out=DIR."
        )
    hints = typing.get_type_hints(ExportConfig)
    keys = {key: checked(key, values.get(key), hints[key], rules_of(field)) for key, field in fields.items()}
    config = frozen_copy(ExportConfig(**keys), out=absolute_path("out", keys["out"]))
    config.check()
    return ExportJob(network, config)


def run(job: ExportJob) -> Export:
    """Write the network in this process, with its preprocessing and the code that loads it."""
    # These import torch, for which help and the errors of `parse` should not wait.
    from sslrun.weights.export import export
    from sslrun.weights.network import load_network

    network = load_network(job.network)
    log.info(network.report)
    exported = export(network, job.config)
    return Export(Path(job.config.out), exported.format, exported.code, exported.difference, tuple(exported.warnings))
