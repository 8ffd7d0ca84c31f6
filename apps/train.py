"""`sslrun train`."""

from sslrun.config.compose import Values, run_command
from sslrun.config.parse import parse_config
from sslrun.run_folder import RunFolder


def main(arguments: list[str]) -> None:
    run_command("train", arguments, job)


def job(values: Values) -> None:
    config = parse_config(values)
    from sslrun.launch.start import train  # After the checks, which should not wait for the import.

    train(config)
    if str(RunFolder(config.run.dir).status().get("reason")).startswith("SIG"):
        raise SystemExit(0)  # The signal was meant for the whole sweep.
