"""Checks the keys of `sslrun doctor`, starts its ranks, and returns their report."""

import contextlib
import dataclasses
import functools
import shutil
import signal
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sslrun.commands.doctor.config import DoctorConfig, DoctorOptions
from sslrun.commands.doctor.report import Finding, Report
from sslrun.config.parse import absolute_path
from sslrun.config.schema import defaults_of
from sslrun.config.validate import fill
from sslrun.engines.config import DistributedConfig
from sslrun.errors import RunError, UserError
from sslrun.launch.environment import found_place, is_first_process
from sslrun.launch.failure import MEMORY_ADVICE
from sslrun.runtime.scratch import temporary_folder
from sslrun.settings import frozen_copy

DEFAULTS = {"doctor_defaults": {"doctor": defaults_of(DoctorOptions)}}
_KEYS = (
    "out",
    *(f"doctor.{field.name}" for field in dataclasses.fields(DoctorOptions)),
    *(f"distributed.{name}" for name in ("nproc", "nnodes", "device", "timeout_s")),
)
_CPU_RANKS = 2
_CURE_FOR_A_DEAD_RANK = (
    "Look for the cause in the output above and in the kernel's log (dmesg). Ask for more memory if it ran out; "
    "after a crash, reinstall torch or have the node checked."
)


def parse(values: Mapping[str, Any]) -> DoctorConfig:
    """Return the checked config, or raise a UserError."""
    _refuse_unknown_keys(values)
    options = fill(DoctorOptions, values.get("doctor", {}), "doctor")
    distributed = fill(DistributedConfig, values.get("distributed", {}), "distributed")
    out = None
    if values.get("out") is not None:
        if not str(values["out"]).lower().endswith(".json"):
            raise UserError(f"out={values['out']} is for the report.\nGive a name that ends in .json, or null.")
        out = Path(str(absolute_path("out", values["out"])))
    folder = Path(str(absolute_path("doctor.dir", options.dir)))
    return DoctorConfig(folder, options.timeout_s, out, frozen_copy(distributed))


def _refuse_unknown_keys(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if isinstance(value, Mapping):
            for inner in value:
                require_known(f"{name}.{inner}")
        else:
            require_known(name)


def require_known(key: str) -> None:
    """Raise a UserError unless the command has this key."""
    if key not in _KEYS:
        raise UserError(f"{key} is not a key of `sslrun doctor`.\nIts keys are: {', '.join(_KEYS)}.")


def run(config: DoctorConfig) -> Report:
    """Run all tests and return the report. Under srun or torchrun, every rank calls this."""
    scratch = config.folder / f"sslrun-doctor-{uuid.uuid4().hex[:12]}"
    report = Report(running="start")
    _store(report, config.out)
    if found_place() is None:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # The ranks report a folder that cannot be written.
                scratch = stack.enter_context(temporary_folder(config.folder, "sslrun-doctor")) / scratch.name
            report = _run_on_own_ranks(config, scratch, report)
        _store(report, config.out)
        return report
    try:
        _run_on_ranks(config, scratch, report, None)
    finally:
        signal.alarm(0)  # The watchdog has left it set, in case the process group hangs as it ends.
    return report


def _run_on_own_ranks(config: DoctorConfig, scratch: Path, report: Report) -> Report:
    """Start the ranks, and return the report that rank 0 leaves in a file, with the cause if a rank died."""
    from sslrun.launch.process_group import gpu_count  # It imports torch.

    if config.distributed.nproc is None and not gpu_count(config.distributed):
        config = dataclasses.replace(config, distributed=dataclasses.replace(config.distributed, nproc=_CPU_RANKS))
    with temporary_folder() as private:
        report_file = private / "report.json"
        report.write(report_file)
        try:
            _run_on_ranks(config, scratch, report, report_file)
        except UserError:
            raise
        except RunError as error:
            report = Report.read(report_file)
            # After a hang, the report has its failure already.
            if report.running is not None or report.passed:
                cause = str(error).removesuffix(MEMORY_ADVICE).strip()
                report.add(report.running or "end", Finding("failed", cause, _CURE_FOR_A_DEAD_RANK))
            return report
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return Report.read(report_file)


def _run_on_ranks(config: DoctorConfig, scratch: Path, report: Report, report_file: Path | None) -> None:
    # These import torch, for which help and the errors of `parse` should not wait.
    from sslrun.commands.doctor.rank import run_tests
    from sslrun.launch.start import run_on_ranks

    run_on_ranks(functools.partial(run_tests, config, scratch, report, report_file), config.distributed)


def _store(report: Report, out: Path | None) -> None:
    if out is not None and is_first_process():
        # The ranks refuse an unusable `out` together, so that none waits for a rank that has left.
        with contextlib.suppress(OSError):
            report.write(out)
