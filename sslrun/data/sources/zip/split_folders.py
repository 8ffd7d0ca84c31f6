"""Finds the folder inside zip archives that holds the wanted split."""

import posixpath

from sslrun.data.index import paths
from sslrun.data.index.place import Place
from sslrun.data.sources.archive_files import is_optional, keys_for_splits, usual_name, usual_splits
from sslrun.errors import UserError, not_an_option


def common_folder(names: list[str]) -> str:
    """Return the folder that holds all of these files, with its last slash, or else the empty text."""
    start = posixpath.commonprefix([min(names), max(names)])
    return start[: start.rfind("/") + 1]


def folder_of_split(names: list[str], place: Place) -> tuple[str | None, list[str]]:
    """Return the start of the wanted images' names, or None if their split is optional and absent, and warnings."""
    common = common_folder(names)
    tops = sorted({name[len(common) : name.find("/", len(common)) + 1] for name in names})
    groups = _split_folders([top for top in tops if top])
    named = place.config.split
    if named is not None and (f"{named}/" in tops or usual_name(named) not in groups):
        return _named_folder(names, [top.rstrip("/") for top in tops if top], place), []
    if not groups:
        return (None if is_optional(place) else ""), []
    splits = usual_splits(place) if named is None else (usual_name(named),)
    folders = next((groups[split] for split in splits if split in groups), [])
    exact = [folder for folder in folders if folder.rstrip("/").lower() in paths.SPLIT_OF_WORD]
    candidates = exact or folders
    if not candidates and is_optional(place):
        return None, []
    if len(candidates) != 1:
        choices = keys_for_splits(place, (top.rstrip("/") for top in candidates or tops if top))
        raise UserError(f"{place.key}: it is not clear which folder in the archive is meant.\nAdd {choices}.")
    unused = [top for top in tops if top != candidates[0] and (top in folders or not paths.split_of(top))]
    warnings = []
    if unused and not place.is_validation:
        places = ", ".join(repr(common + top or "/") for top in unused[:5])
        warnings.append(f"{place.key}: training uses {common + candidates[0]!r}, and not the images in {places}.")
    return common + candidates[0], warnings


def _split_folders(folders: list[str]) -> dict[str, list[str]]:
    """Return the folders by split, or nothing if they are classes, among which may be `train` and `test tube`."""
    groups: dict[str, list[str]] = {}
    for folder in folders:
        split = paths.split_of(folder)
        if split:
            groups.setdefault(split, []).append(folder)
    if len(groups) < 2 or 2 * sum(map(len, groups.values())) < len(folders):
        return {}
    return groups


def _named_folder(names: list[str], tops: list[str], place: Place) -> str:
    """Return the outermost folder whose path ends as the split's key says."""
    ending = f"/{str(place.config.split).strip('/')}/"
    found = {name[: f"/{name}".find(ending) + len(ending) - 1] for name in names if ending in f"/{name}"}
    if not found:
        raise not_an_option(place.key_for("split"), place.config.split, tops[:20] or ["null"])
    depth = min(folder.count("/") for folder in found)
    outermost = sorted(folder for folder in found if folder.count("/") == depth)
    if len(outermost) > 1:
        choices = keys_for_splits(place, (folder.rstrip("/") for folder in outermost))
        raise UserError(
            f"{place.keys(split=place.config.split)} names several folders in the archive.\nChoose {choices}."
        )
    return outermost[0]
