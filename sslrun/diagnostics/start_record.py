"""Keeps each image's results of step 0 in the run folder, because the starting network is gone after one step."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from sslrun.diagnostics.findings import ImageResults
from sslrun.runtime.atomic_files import write_atomically


class StartRecord:
    """Only rank 0 has one."""

    def __init__(self, path: Path, preprocessing: str, step: int) -> None:
        """Open the record of a run that is at this step. `preprocessing` tells how its images reach the network."""
        self._path = path
        self._preprocessing = preprocessing
        if step == 0:
            path.unlink(missing_ok=True)  # It would be that of an earlier attempt.
        self._results = self._read()

    def write(self, results: dict[str, ImageResults]) -> None:
        arrays: dict[str, Any] = {}
        for name, found in results.items():
            arrays[f"{name}/indices"] = found.indices
            arrays[f"{name}/values"] = found.values
            arrays[f"{name}/conditions"] = np.array(found.conditions + self._preprocessing)
        file = io.BytesIO()
        np.savez(file, **arrays)
        write_atomically(self._path, file.getvalue())
        self._results = self._read()

    def get(self, name: str, conditions: str) -> ImageResults | None:
        """Return step 0's results of this name, if it has any that were measured under the same conditions."""
        results = self._results.get(name)
        if results is None or results.conditions != conditions + self._preprocessing:
            return None
        return results

    def _read(self) -> dict[str, ImageResults]:
        """Return the file's results. A run of an earlier release has no file, and a damaged one counts as none."""
        results = {}
        try:
            with np.load(self._path, allow_pickle=False) as arrays:
                for name in {key.rpartition("/")[0] for key in arrays}:
                    conditions = str(arrays[f"{name}/conditions"])
                    results[name] = ImageResults(arrays[f"{name}/indices"], arrays[f"{name}/values"], conditions)
        except Exception:  # A flipped bit can raise nearly anything in zipfile, zlib or NumPy's parser.
            return {}
        return results
