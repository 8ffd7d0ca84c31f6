"""Prepares a command line for Hydra, whose grammar would refuse or alter many ordinary paths."""

import os
import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from sslrun.config.parse import common_keys
from sslrun.config.schema import PATH_KEYS, TEXT_KEYS, escape_interpolations
from sslrun.config.vissl import refuse_vissl_overrides
from sslrun.errors import UserError
from sslrun.run_folder import RunFolder

_FLAGS_WITH_VALUE = {
    "--cfg",
    "-c",
    "--package",
    "-p",
    "--config-path",
    "-cp",
    "--config-name",
    "-cn",
    "--config-dir",
    "-cd",
}
_LONG_FLAGS = (
    *(flag for flag in _FLAGS_WITH_VALUE if flag.startswith("--")),
    *("--help", "--hydra-help", "--version", "--resolve", "--run", "--multirun", "--shell-completion", "--info"),
)
_CLUSTER_TEXT = (
    "job_name",
    "partition",
    "time",
    "gpu_type",
    "account",
    "qos",
    "constraint",
    "container",
    "python",
)
_PATH_KEYS = (*PATH_KEYS, "out", "eval.dir", "doctor.dir", "hydra.run.dir", "hydra.sweep.dir")
_TEXT_KEYS = (*TEXT_KEYS, *_PATH_KEYS, *(f"cluster.{name}" for name in _CLUSTER_TEXT))

_HYDRA_SETTINGS = {
    # The run folder is ours; Hydra gets no folder and no log of its own.
    "hydra/output": "sslrun",
    "hydra.output_subdir": "null",
    "hydra/job_logging": "none",
    "hydra/hydra_logging": "none",
}


def hydra_arguments(arguments: list[str], sweep_folder: str | None = None) -> list[str]:
    """Return the arguments as Hydra needs them: its own settings, the overrides with text quoted, and the flags.

    Hydra keeps its record of a sweep in `sweep_folder`, or else beside the runs.
    """
    flags, overrides = _flags_and_overrides(arguments)
    refuse_vissl_overrides(overrides)
    sweeping = "--multirun" in arguments or "-m" in arguments
    overrides = [as_addition(_as_text(override, sweeping)) for override in overrides]
    given = {override.partition("=")[0].lstrip("+") for override in overrides}
    for position, flag in enumerate(flags[:-1]):
        if flag in ("--config-path", "-cp") and os.path.isdir(flags[position + 1]):
            # Hydra would look for a relative path inside the package.
            folder = os.path.abspath(flags[position + 1])
            flags[position + 1] = folder
            if "run.dir" not in given and RunFolder(folder).holds_a_run():  # The run may have moved since.
                overrides.append(_as_text("run.dir=" + escape_interpolations(folder), sweeping=False))
    defaults = dict(_HYDRA_SETTINGS)
    if sweep_folder:
        defaults["hydra.sweep.dir"] = _quoted(sweep_folder)
    settings = [f"{key}={value}" for key, value in defaults.items() if key not in given]
    # argparse wants the overrides in one run.
    return [*settings, *overrides, *flags]


def _flags_and_overrides(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Separate Hydra's flags, with their values, from the overrides."""
    flags = []
    overrides = []
    previous = ""
    for argument in arguments:
        if argument.startswith("--"):
            _require_known(argument.partition("=")[0])
        is_topic = previous in ("--info", "-i") and "=" not in argument
        if argument.startswith("-") or previous in _FLAGS_WITH_VALUE or is_topic:
            flags.append(argument)
        else:
            overrides.append(argument)
        previous = argument
    return flags, overrides


def _require_known(flag: str) -> None:
    """Refuse a flag that Hydra lacks. Its parser takes any unambiguous start of a flag."""
    if any(known.startswith(flag) for known in _LONG_FLAGS):
        return
    if "--experimental-rerun".startswith(flag):
        raise UserError("--experimental-rerun would load a pickle. Run the same command again instead.")
    name = flag.lstrip("-").replace("-", "_")
    meant = (key for key in common_keys() if name in (key, key.replace(".", "_"), key.partition(".")[2]))
    examples = " or ".join(f"{key}=VALUE" for key in meant) or "train.epochs=10 or model=resnet18"
    raise UserError(f"{flag} is not a flag.\nSettings are written without dashes, as {examples}. --help lists them.")


def _as_text(override: str, sweeping: bool) -> str:
    """Quote the value of a text key, unless it is already quoted, null, or a list to sweep."""
    key, equals, value = override.partition("=")
    if not equals or key.lstrip("+") not in _TEXT_KEYS or value == "null":
        return override
    if re.fullmatch(r"""(['"]).*\1""", value, re.DOTALL) or (sweeping and "," in value and _parses(override)):
        return override
    if key.lstrip("+") in _PATH_KEYS:
        value = os.path.expanduser(value)  # A shell does not, after `run.dir=`.
    return f"{key}={_quoted(value)}"


def _quoted(value: str) -> str:
    escaped = re.sub(r"(\\*)('|\Z)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), value)
    return f"'{escaped}'"


def as_addition(override: str) -> str:
    """Let an override add a key of `model`, `loss` or `teacher`.

    Hydra knows only the keys in a user's YAML. The dataclass knows all, and refuses the others later.
    """
    if re.match(r"(model|loss|teacher)\.[\w.]+=", override):
        return f"++{override}"
    return override


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_override(override)
    except HydraException:
        return False
    return True
