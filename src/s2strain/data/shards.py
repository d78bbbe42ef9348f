"""The files that paths and patterns name, with each file of sources beside its files of targets."""

import glob
import re
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ..config.data import Files
from ..errors import InputError, MissingFileError
from ..textfiles import DataFile

_WILDCARD = re.compile(r"\*\*/|\*+|\?|\[[^]]+\]")


class _Match(NamedTuple):
    wild: str
    """What the pattern's wildcards stand for."""
    path: str


def _matches(name: str) -> list[_Match]:
    # A file's own name wins, whatever brackets it has.
    if Path(name).is_file():
        return [_Match("", name)]
    paths = [path for path in glob.glob(name, recursive=True) if Path(path).is_file()]
    if not paths and Path(name).is_dir():
        raise MissingFileError(f"There is no file {name}. For the files in that folder, write {Path(name, '*')}.")
    if not paths:
        raise MissingFileError(f"There is no file {name}.")
    pattern = re.compile("(.*)".join(map(re.escape, _WILDCARD.split(name))))
    matches = []
    for path in paths:
        found = pattern.fullmatch(path)
        wild = "".join(found.groups()) if found else ""
        matches.append(_Match(wild, path))
    return sorted(matches)


def _matches_by_name(files: Files) -> list[list[_Match]]:
    if isinstance(files, str):
        files = [files]
    return [_matches(name) for name in files or []]


def _go_together(source: _Match, target: _Match) -> bool:
    if source.wild and target.wild:
        return source.wild == target.wild
    return source.wild in target.path and target.wild in source.path


def find_shards(files: Files, target_files: Files, split: str) -> list[tuple[str, ...]]:
    """Each file of sources with its files of targets, in sorted order."""
    sources = list(chain.from_iterable(_matches_by_name(files)))
    targets = _matches_by_name(target_files)
    all_targets = list(chain.from_iterable(targets))
    if len(sources) == 1:
        return [tuple(match.path for match in (*sources, *all_targets))]
    if any(len(matches) != len(sources) for matches in targets):
        if len(all_targets) != len(sources):
            raise InputError(
                f"{split}_file names {len(sources)} files, but {split}_target_file names {len(all_targets)}. Give one "
                "file of targets for each, or for several references a list of patterns that each match that many."
            )
        targets = [all_targets]
    shards = list(zip(sources, *targets, strict=True))
    for source, *own in shards:
        stray = [target.path for target in own if not _go_together(source, target)]
        if stray:
            raise InputError(
                f"{source.path} would be paired with {stray[0]}, whose name does not match. Make the wildcards of "
                f"{split}_file and {split}_target_file stand for the same text, or list both in the same order."
            )
    return sorted(tuple(match.path for match in shard) for shard in shards)


def repeated(shards: list[tuple[str, ...]]) -> str | None:
    """A file of sources that is named twice, or both packed and unpacked."""
    counts = Counter(DataFile(paths[0]).unpacked_path.resolve() for paths in shards)
    return next((path.name for path, count in counts.items() if count > 1), None)
