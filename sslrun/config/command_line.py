"""Runs a command line: one job, a sweep of jobs, or one of Hydra's flags such as --help."""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from sslrun.config.arguments import hydra_arguments
from sslrun.config.compose import CONFIG_PACKAGE, Composed, compose, composing, plain_values, register_defaults, settle
from sslrun.config.hydra_errors import CONFIG_ERRORS, reworded
from sslrun.config.hydra_folders import is_placed, place_run
from sslrun.config.limits import without_limits
from sslrun.config.schema import escape_interpolations
from sslrun.errors import UserError
from sslrun.launch.failure import Failure, describe, tell
from sslrun.monitor.trackers.destinations import without_credentials
from sslrun.runtime.atomic_files import write_atomically
from sslrun.runtime.processes import control
from sslrun.runtime.scratch import temporary_folder

_SPELLINGS = {"-c": ["--cfg"], "--cfg=job": ["--cfg", "job"]}
_FLAGS_THAT_FIND_FILES = ("--config-", "-cp", "-cn", "-cd")


class _Signalled(BaseException):
    """Ends a sweep after a stop signal. Hydra would go on after an Exception."""


@dataclass(frozen=True)
class App:
    """Joins a command to Hydra."""

    name: str
    """The command, whose root config is configs/NAME.yaml."""
    job: Callable[[Composed], None]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The nodes that its config files name, besides those of `train`."""
    numbered: tuple[str, ...] = ()
    """The keys that name outputs, of which each job of a sweep gets its own."""
    sweeps_in_run_dir: bool = False
    """Whether the command makes runs. Hydra's folders then place them, and its record of a sweep is kept there."""
    show: Callable[[str], None] | None = None
    """It prints `--cfg job --resolve` for a command whose config follows `model.weights`, which Hydra cannot know."""

    def __call__(self, arguments: list[str]) -> None:
        """Call `job` for each job that the arguments ask for."""
        shown = _without_request_to_show(arguments)
        show = self.show
        if shown is not None and show is not None:
            self._run_under_hydra(shown, lambda config: show(_settled_yaml(config)))
            return
        single = self._compose_plain_run(arguments)
        if single is None:
            self._run_under_hydra(arguments, self._job_under_hydra)
        else:
            self.job(single)

    def _compose_plain_run(self, arguments: list[str]) -> Composed | None:
        """Return the job of a command line that needs nothing of `hydra.main`, which would compose it twice."""
        if any(argument.startswith("-") or "hydra" in argument for argument in arguments):
            return None
        overrides = hydra_arguments(arguments)
        # `hydra.main` explains a mistake best, since it knows about sweeps.
        with composing(self.defaults), contextlib.suppress(*CONFIG_ERRORS):
            config = compose(self.name, overrides)
            # A search-path plug-in may bring files that configure Hydra itself.
            node = config.hydra
            if not (node.mode or node.callbacks or node.job.env_set or node.job.chdir or is_placed(node)):
                return plain_values(config, node.overrides.task)
        return None

    def _run_under_hydra(self, arguments: list[str], job: Callable[[DictConfig], None]) -> None:
        failures: list[Failure] = []
        process = os.getpid()

        def task(config: DictConfig) -> None:
            try:
                job(config)
            except Exception as error:
                if os.getpid() != process:  # Under a launcher plug-in, Hydra carries the error home.
                    raise
                failure = describe(reworded(error) if isinstance(error, CONFIG_ERRORS) else error)
                failures.append(failure)
                if HydraConfig.get().mode == RunMode.MULTIRUN:  # One bad job does not end a sweep.
                    tell(f"error in job {HydraConfig.get().job.num}: {failure.message}")
                    failure.message = f"{len(failures)} of the sweep's jobs failed."
            if control.signal and os.getpid() == process:
                raise _Signalled

        try:
            with self._sweep_folder() as sweep_folder:
                argv = [f"sslrun {self.name}", *hydra_arguments(arguments, sweep_folder)]
                with composing(self.defaults), _as_hydras_program(argv), contextlib.suppress(_Signalled):
                    hydra.main(f"pkg://{CONFIG_PACKAGE}", self.name, version_base="1.3")(task)()
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise UserError(f"Cannot use {error.filename!r}: {error.strerror}.\nCheck run.dir.") from None
        if failures:
            raise failures[-1].as_error()

    @contextlib.contextmanager
    def _sweep_folder(self) -> Iterator[str | None]:
        """Yield where Hydra may write a sweep's multirun.yaml, or None if that is kept beside the runs."""
        if self.sweeps_in_run_dir:
            yield None
            return
        with temporary_folder() as folder:
            yield escape_interpolations(str(folder))

    def _job_under_hydra(self, config: DictConfig) -> None:
        composed = self._input_of_job(config)
        with without_limits():
            self.job(composed)

    def _input_of_job(self, config: DictConfig) -> Composed:
        register_defaults()  # A launcher plug-in runs the job in a new process.
        state = HydraConfig.get()
        if state.mode == RunMode.MULTIRUN:
            _remove_credentials(Path(state.runtime.cwd, state.sweep.dir, "multirun.yaml"), config)
        placed = self.sweeps_in_run_dir and place_run(config, state)
        if state.mode == RunMode.MULTIRUN and not placed:
            for key in self.numbered:
                _number_output(config, key, state.job.num)
        return plain_values(config, state.overrides.task, state)


def _without_request_to_show(arguments: list[str]) -> list[str] | None:
    """Return the arguments without `--cfg job --resolve`, or None if they ask for anything else."""
    words = [word for argument in arguments for word in _SPELLINGS.get(argument, [argument])]
    if ("--cfg", "job") not in itertools.pairwise(words) or "--resolve" not in words:
        return None
    others = [word for word in words if word not in ("--cfg", "job", "--resolve")]
    if any(word.startswith("-") and not word.startswith(_FLAGS_THAT_FIND_FILES) for word in others):
        return None
    return others


def _settled_yaml(config: DictConfig) -> str:
    state = HydraConfig.get()
    place_run(config, state)
    settle(config, state.overrides.task, state)
    return OmegaConf.to_yaml(config, resolve=True).removesuffix("\n")


def _remove_credentials(record: Path, config: DictConfig) -> None:
    """Take the credentials of a job's `monitor.mlflow` out of Hydra's record of the sweep."""
    uri = OmegaConf.select(config, "monitor.mlflow")
    if isinstance(uri, str) and uri != without_credentials(uri) and record.exists():
        text = record.read_text(encoding="utf-8")
        write_atomically(record, text.replace(uri, without_credentials(uri)))


def _number_output(config: DictConfig, key: str, number: int) -> None:
    """Give a job of a sweep its own output: a number in the name of the file `out`, or a folder in any other."""
    value = OmegaConf.select(config, key)
    if not value:
        return
    if key == "out":
        stem, suffix = os.path.splitext(str(value))
        numbered = f"{stem}-{number}{suffix}"
    else:
        numbered = os.path.join(str(value), str(number))
    OmegaConf.update(config, key, escape_interpolations(numbered))


@contextlib.contextmanager
def _as_hydras_program(argv: list[str]) -> Iterator[None]:
    """Hand `hydra.main` its arguments, and have it raise its errors in place of printing them."""
    own_argv = sys.argv
    was_set = "HYDRA_FULL_ERROR" in os.environ
    sys.argv = argv
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    finally:
        sys.argv = own_argv
        if not was_set:
            del os.environ["HYDRA_FULL_ERROR"]
