"""`model.weights=hf://OWNER/NAME`: files from the Hugging Face hub, through huggingface_hub and its cache."""

import re
from dataclasses import dataclass
from pathlib import Path

from sslrun.errors import UserError, brief
from sslrun.models.config import HUB_PREFIX

CONFIG_FILE = "config.json"

_ADDRESS = re.compile(r"(?P<name>[\w.-]+/[\w.-]+?)/?(?:@(?P<revision>\w[\w./-]*))?", re.ASCII)


class Unreachable(UserError):
    """The cache lacks a file, and the hub gives no answer."""


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str

    def __str__(self) -> str:
        return f"{HUB_PREFIX}{self.name}@{self.revision}"

    @property
    def is_commit(self) -> bool:
        return bool(re.fullmatch(r"[0-9a-f]{40}", self.revision))

    def cached(self, file: str) -> Path | None:
        """Return the file if the cache has it."""
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(path) if isinstance(path, str) else None

    def fetch(self, file: str) -> Path | None:
        """Return the file, downloaded if need be, or None if the repository has none of that name."""
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except Exception as error:  # Each version's HTTP client has its own types.
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            raise self._explained(error) from None

    def is_known_to_lack(self, file: str) -> bool:
        """Return whether the cache remembers that the hub has no such file."""
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.name, file, revision=self.revision)
        return found is not None and not isinstance(found, str)

    def _explained(self, error: Exception) -> UserError:
        from huggingface_hub import constants, errors

        model = f"{HUB_PREFIX}{self.name}"
        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return UserError(
                f"{model} is gated: its owner must grant you access.\n"
                f"Ask for it at {constants.ENDPOINT}/{self.name}, and then {log_in}."
            )
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return UserError(f"{model} does not exist, or is private.\nCheck its name. For a private model, {log_in}.")
        if isinstance(error, errors.RevisionNotFoundError):
            return UserError(f"{model} has no revision {self.revision!r}.\nAfter the @, give a branch, tag or commit.")
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            return UserError(
                f"Cannot store {model} in {constants.HF_HUB_CACHE}: {error.strerror}.\n"
                "Set HF_HOME to a folder that you can write to, and that has room."
            )
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            return Unreachable(
                f"{constants.ENDPOINT} denies access to {model} (status {status}).\n"
                f"If the model is gated or private, {log_in}, with a token that may read it."
            )
        reason = f"{constants.ENDPOINT} is unreachable ({brief(cause)})"
        if constants.HF_HUB_OFFLINE:
            reason = "HF_HUB_OFFLINE forbids a download"
        return Unreachable(
            f"Cannot download {model}: it is not in the cache, and {reason}.\n"
            f"Run `hf download {self.name}` where there is a network, and share or copy {constants.HF_HUB_CACHE}. "
            "Or give a copy of the model's folder as model.weights."
        )


def parse_address(address: str) -> Repository:
    match = _ADDRESS.fullmatch(address.removeprefix(HUB_PREFIX))
    if match is None or ".." in address:
        raise UserError(
            f"model.weights={address!r} is not the name of a model on the hub.\n"
            "Write hf://OWNER/NAME or hf://OWNER/NAME@REVISION, such as hf://facebook/dinov2-small."
        )
    return Repository(match["name"], match["revision"] or "main")


def open_repository(address: str, ask_hub: bool = True) -> Repository:
    """Return the repository at the very commit that the address means now, so that all its files belong together.

    Without `ask_hub`, the commit that the cache last saw will do.
    """
    repository = parse_address(address)
    config = None if ask_hub else repository.cached(CONFIG_FILE)
    config = config or repository.fetch(CONFIG_FILE)
    if config is None:
        raise UserError(
            f"{address} has no {CONFIG_FILE}, so it is no model of transformers or timm.\n"
            "Download its weights file, and give that as model.weights=FILE."
        )
    return Repository(repository.name, config.parent.name)  # The cache names a snapshot's folder after its commit.
