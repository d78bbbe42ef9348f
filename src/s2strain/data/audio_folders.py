"""The tables in a folder of recordings. `datasets` would need a decoder of its own to open one."""

from pathlib import Path

from ..errors import InputError

_COMMON_VOICE_SPLITS = ("train", "dev", "test")


def _common_voice_tables(folder: Path) -> dict[str, str]:
    tables = (folder / f"{split}.tsv" for split in _COMMON_VOICE_SPLITS)
    return {path.stem: str(path) for path in tables if path.is_file() and (folder / "clips").is_dir()}


def audio_tables(folder: Path, language: str | None) -> dict[str, str]:
    """By split. ``language`` chooses among the folders that a download of Common Voice has."""
    found = (path for place in ("", "*/", "data/*/") for path in sorted(folder.glob(f"{place}metadata.*")))
    tables = {"train" if path.parent == folder else path.parent.name: str(path) for path in found}
    tables = tables or _common_voice_tables(folder)
    languages = [path.parent.name for path in sorted(folder.glob("*/clips")) if _common_voice_tables(path.parent)]
    if tables or not languages:
        return tables
    if language is None and len(languages) == 1:
        language = languages[0]
    if language not in languages:
        raise InputError(f"{folder} holds the languages {', '.join(languages)}. Name one with dataset_config_name.")
    return _common_voice_tables(folder / str(language))
