"""The files that paths and patterns name, with each file of sources beside its files of targets."""

import glob
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError, MissingFileError
from ..textfiles import DataFile

Files = str | list[str] | None
"""Paths, or patterns such as ``train-*.jsonl``."""
_WILDCARD = re.compile(r"\*\*/|\*+|\?|\[[^]]+\]")


class _Match(NamedTuple):
    wild: str
    """What the pattern's wildcards stand for."""
    path: str


def _matches(name: str) -> list[_Match]:
    # A file's own name wins, whatever brackets it has.
    if Path(name).is_file():
        return [_Match("", name)]
    if not (paths := [path for path in glob.glob(name, recursive=True) if Path(path).is_file()]):
        hint = f" For the files in that folder, write {Path(name, '*')}." if Path(name).is_dir() else ""
        raise MissingFileError(f"There is no file {name}.{hint}")
    parts = re.compile("(.*)".join(map(re.escape, _WILDCARD.split(name))))
    return sorted(_Match("".join(found.groups()) if (found := parts.fullmatch(path)) else "", path) for path in paths)


def _go_together(source: _Match, target: _Match) -> bool:
    if source.wild and target.wild:
        return source.wild == target.wild
    return source.wild in target.path and target.wild in source.path


def find_shards(files: Files, target_files: Files, split: str) -> list[tuple[str, ...]]:
    """Each file of sources with its files of targets, in sorted order."""
    named, targets = (
        [_matches(name) for name in ([given] if isinstance(given, str) else given or [])]
        for given in (files, target_files)
    )
    sources, every = ([match for matches in side for match in matches] for side in (named, targets))
    if len(sources) == 1:
        return [tuple(match.path for match in (*sources, *every))]
    if any(len(matches) != len(sources) for matches in targets):
        if len(every) != len(sources):
            raise InputError(
                f"{split}_file names {len(sources)} files, but {split}_target_file names {len(every)}. Give one file "
                "of targets for each, or for several references a list of patterns that each match that many."
            )
        targets = [every]
    shards = list(zip(sources, *targets, strict=True))
    for source, *own in shards:
        if stray := [target.path for target in own if not _go_together(source, target)]:
            raise InputError(
                f"{source.path} would be paired with {stray[0]}, whose name does not match. Make the wildcards of "
                f"{split}_file and {split}_target_file stand for the same text, or list both in the same order."
            )
    return sorted(tuple(match.path for match in shard) for shard in shards)


def repeated(shards: list[tuple[str, ...]]) -> str | None:
    """A file of sources that is named twice, or both packed and unpacked."""
    counts = Counter(DataFile(paths[0]).unpacked_path.resolve() for paths in shards)
    return next((path.name for path, count in counts.items() if count > 1), None)
