"""The one atomic write, and the numbered JSON files that use it."""

import json
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

from .errors import InputError

S = TypeVar("S", bound="Stored")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which then takes the place of ``path``. A reader never sees a part of either."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_native_id()}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace_file(path: Path, parts: Iterable[str]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(parts)


@dataclass
class Stored:
    """A dataclass that is kept in a folder as one JSON file with a format number."""

    FILE_NAME: ClassVar[str]
    FORMAT: ClassVar[int]

    @classmethod
    def read(cls: type[S], folder: Path) -> S | None:
        path = folder / cls.FILE_NAME
        if not path.exists():
            return None
        try:
            values = json.loads(path.read_bytes())
            if (found := values.pop("format")) == cls.FORMAT:
                return cls(**values)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged ({error!r}). Restore it or delete it.") from error
        raise InputError(f"{path} has format {found}, and this is format {cls.FORMAT}: upgrade s2strain.")

    def write(self, folder: Path) -> None:
        text = json.dumps({"format": self.FORMAT, **asdict(self)}, indent=2, ensure_ascii=False)
        replace_file(folder / self.FILE_NAME, [text, "\n"])
