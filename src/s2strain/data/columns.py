"""Find the source and the target among a row's columns."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from ..config.checks import did_you_mean
from ..config.choices import ROW_RULES
from ..config.template import template_columns
from ..errors import InputError
from ..textfiles import Remarks
from ..types import Row
from .audio_columns import SPEECH_COLUMNS, AudioColumns
from .cells import find, find_all, find_first, is_among, text_of
from .example import Example
from .fields import ANSWERS, BESIDE_A_CHAT, CHATS, CONTEXTS, INSTRUCTIONS, LABELS, Fields
from .tools import as_json

_KNOWN_SHAPES = 256
# The answers that a preference set labels.
_JUDGED = ("completion", "response")
_SAY_SOMETHING = (*INSTRUCTIONS, *CONTEXTS, "system_prompt", "history", "tools")


@dataclass(frozen=True)
class Columns:
    source: str | None = None
    target: str | list[str] | None = None
    source_lang: str | None = None
    target_lang: str | None = None
    split: str = "validation"
    audio: AudioColumns | None = None
    """Set if the sources are sound."""
    row_rules: int = ROW_RULES
    template: str | None = None
    usual_template: str | None = None
    """Is used where the rows have its columns."""
    usual_source: str | None = field(default=None, repr=False)
    """Is tried first, unless ``source`` is set."""
    kept: tuple[str, ...] = field(default=(), repr=False)
    """Are copied into each example."""
    sources_only: bool = field(default=False, repr=False)
    remarks: Remarks = field(default_factory=dict, repr=False, compare=False)
    unused: dict[str, None] = field(default_factory=dict, repr=False, compare=False)
    """The columns that were seen and not read, in their order."""
    headers: list[list[str]] = field(default_factory=list, repr=False, compare=False)
    """The first rows that were dropped from shards whose columns go by number."""
    _kept_seen: set[str] = field(default_factory=set, repr=False, compare=False)
    _shapes: dict[tuple[str, ...], Fields] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def target_required(self) -> bool:
        return self.split != "test"

    @property
    def _knows_layouts(self) -> bool:
        return self.row_rules > 1 and self.audio is None

    def _named(self, side: str) -> list[str]:
        if side == "source" and self.template:
            return template_columns(self.template)
        named = getattr(self, side)
        if isinstance(named, str):
            return [named]
        return named or []

    def _candidates(self, side: str) -> list[str]:
        named = self._named(side)
        if named:
            return named[:1]
        candidates = []
        if side == "source" and self.usual_source:
            candidates.append(self.usual_source)
        candidates += SPEECH_COLUMNS[side] if self.audio else [side]
        language = getattr(self, f"{side}_lang")
        if language:
            # mBART's en_XX is en in most data sets.
            candidates += [language, language.split("_")[0]]
        return candidates

    @property
    def numbered(self) -> list[str]:
        """The sources and the targets, if all that are named are numbers."""
        named = [*self._named("source"), *self._named("target")]
        are_numbers = all(re.fullmatch("[0-9]{1,4}", name) for name in named)
        return named if self._named("source") and are_numbers else []

    @property
    def numbers(self) -> list[int] | None:
        return [int(name) for name in self.numbered] or None

    def locate(self, names: Iterable[str], side: str, where: str) -> str | None:
        """A column that shows the names to be a header."""
        names = list(names)
        candidates = self._candidates(side)
        if side == "source" and self._template_for(names, where):
            candidates = template_columns(self._template_for(names, where) or "")[:1]
        elif self._knows_layouts and not self._named(side):
            candidates += (*INSTRUCTIONS, *CONTEXTS[:2], *CHATS, "chosen") if side == "source" else ANSWERS
        return find_first(names, candidates, where)

    def beside(self, file: str) -> "Columns":
        return self if self.audio is None else replace(self, audio=self.audio.beside(file))

    def missing(self, names: Iterable[str], side: str, where: str, key: str = "column", wanted: str = "") -> str:
        names = [name[:40] for name in names]
        wanted = wanted or self._candidates(side)[-1 if key == "lang" else 0]
        if {"role", "content"} <= {*names}:
            return f'{where}: each conversation must be one row, of the form {{"messages": [...]}}.'
        option = f"{SPEECH_COLUMNS[side][0] if self.audio else side}_{key}"
        near = difflib.get_close_matches(wanted, names, n=1)
        cure = f"Did you mean {option}: {near[0]}?" if near else f"Name the right one with {option}."
        if side == "source" and self.template:
            cure = "source_template names it." + "".join(f" Did you mean {{{name}}}?" for name in near)
        return f"{where}: no column {wanted!r} among {names[:20]}. {cure}"

    def needed(self, names: list[str], where: str) -> list[str]:
        """The columns to load, as others may hold images or sound."""
        if self._nested_in(names, where) is not None:
            return names
        chosen = self._fields(tuple(names), where, "column").columns
        chosen += [name for name in find_all(names, self.kept, where) if name not in chosen]
        return [*chosen, *self.audio.find(names, where).values()] if self.audio else chosen

    def required(self, names: list[str], where: str) -> list[str]:
        """Of a table's columns, those without which a row is too short."""
        fields = self._fields(tuple(names), where, "column")
        if not (fields.targets or fields.is_chat) and self.target_required:
            raise InputError(self.missing(names, "target", where))
        return [*fields.filling.values(), *fields.targets, *filter(None, [fields.source])]

    def example(self, row: object, where: str, names: Iterable[str] | None = None) -> Example:
        """``names`` are all of the file's columns, if the row has only those that are needed."""
        if not isinstance(row, Mapping):
            raise InputError(f"{where}: expected an object with named fields, but found {reprlib.repr(row)[:40]}.")
        example = self._example(row, tuple(row if names is None else names), where)
        if not self.kept:
            return example
        found = {name: find(row, name, where) for name in self.kept}
        self._kept_seen.update(name for name, own in found.items() if own is not None)
        return example._replace(kept={name: None if own is None else as_json(row[own]) for name, own in found.items()})

    def check_kept(self, name: str) -> None:
        """After reading. A row of JSON may lack a key that others have."""
        for wanted in self.kept:
            if wanted not in self._kept_seen:
                raise InputError(f"keep_columns: {name} has no column {wanted!r}.{did_you_mean(wanted, self.unused)}")

    def _example(self, row: Row, shape: tuple[str, ...], where: str) -> Example:
        key = "column"
        nested = None if shape in self._shapes else row.get(self._nested_in(shape, where) or "")
        if isinstance(nested, Mapping):
            row = nested
            shape = tuple(nested)
            key = "lang"
        fields = self._fields(shape, where, key)
        if fields.label is not None and fields.verdict(row) is None:
            self.unused[fields.label] = None
        if self.audio is None or fields.source is None:
            return self._with_answer(fields.example(row, where), fields, shape, where)
        source = row[fields.source]
        if isinstance(source, str | int | None):
            source = text_of(source, fields.source, where)
        return self.audio.example(source, fields.references(row, where), row, where, fields.targets)

    def example_of_lines(self, source: str, references: list[str] | None, where: str) -> Example:
        if self.template:
            raise InputError(f"{where}: source_template needs columns, but this file is read line by line.")
        return (
            Example(source, references, where=where)
            if self.audio is None
            else self.audio.example(source, references, {}, where)
        )

    def _with_answer(self, example: Example, fields: Fields, names: tuple[str, ...], where: str) -> Example:
        """Only its cell shows whether a source is a conversation, which holds its own answer."""
        lacks_column = not fields.targets and not fields.is_chat and not any(example.references or ())
        if self.target_required and (example.references is None or (lacks_column and self._knows_layouts)):
            raise InputError(self.missing(names, "target", where))
        return example

    def _nested_in(self, names: Iterable[str], where: str) -> str | None:
        return find(names, "translation", where) if self.locate(names, "source", where) is None else None

    def _template_for(self, names: list[str], where: str) -> str | None:
        if self.template or self.source or not self.usual_template:
            return self.template
        wanted = template_columns(self.usual_template)
        lacking = [name for name in wanted if find(names, name, where) is None]
        if lacking and len(lacking) < len(wanted):
            raise InputError(
                f"{where}: the model's source_template, {self.usual_template!r}, needs a column {lacking[0]!r}. Rename "
                "one, or give source_template or source_column."
            )
        return None if lacking else self.usual_template

    def _fields(self, names: tuple[str, ...], where: str, key: str) -> Fields:
        if names not in self._shapes:
            if len(self._shapes) >= _KNOWN_SHAPES:
                self._shapes.clear()
            self._shapes[names] = self._choose(list(names), where, key)
            self._note_unused(names, self._shapes[names], where)
        return self._shapes[names]

    def _choose(self, names: list[str], where: str, key: str) -> Fields:
        template = self._template_for(names, where)
        source = None if template else self._source(names, where)
        if source is None and template is None:
            raise InputError(self.missing(names, "source", where, key))
        is_chat = source is not None and self.audio is None and is_among(source, (*CHATS, "chosen"))
        targets = self._targets(names, source, where, key, is_chat)
        fields = Fields(source, targets, is_chat=is_chat, needs_answer=self.target_required)
        if template is not None:
            fields = replace(fields, template=template, filling=self._filling(template, names, where))
        if self.row_rules == 1:
            system = find(names, "system", where) if is_chat else None
            return replace(fields, texts_only=True, others={"system": system} if system else {})
        if self.audio is not None:
            return fields
        free = [name for name in names if name not in fields.columns and name not in self._named("target")]
        is_instruction = source is not None and is_among(source, INSTRUCTIONS)
        others = {own: find_first(free, spellings, where) for own, spellings in BESIDE_A_CHAT.items()}
        label = None if self.sources_only else find_first(free, LABELS, where)
        return replace(
            fields,
            contexts=find_all(free, CONTEXTS, where) if is_instruction else (),
            # Beside a plain source, "system" may be what made a translation.
            others={
                own: name for own, name in others.items() if name and (is_chat or is_instruction or own == "tools")
            },
            label=label,
            label_may_count=label is not None and (is_chat or any(is_among(name, _JUDGED) for name in targets)),
        )

    def _source(self, names: list[str], where: str) -> str | None:
        usual = find_first(names, self._candidates("source"), where)
        if self.source or self.audio or (usual and is_among(usual, [self.usual_source or ""])):
            return usual
        has_target = find_first(names, self._candidates("target"), where) is not None
        # In many data sets of chats and instructions, "source" says where a row came from.
        chat = find_first(names, CHATS if self._knows_layouts else CHATS[:2], where)
        if usual and has_target:
            return usual
        if chat or not self._knows_layouts:
            return chat or usual
        instructions = find_all(names, INSTRUCTIONS, where)
        if usual and not (instructions and self.locate(names, "target", where)):
            return usual
        if len(instructions) > 1:
            raise InputError(
                f"{where}: the columns {instructions} could each be the source. Name one with source_column, or join "
                "them with source_template."
            )
        return next(iter(instructions), None) or find_first(names, (*CONTEXTS[:2], "chosen"), where)

    def _targets(self, names: list[str], source: str | None, where: str, key: str, is_chat: bool) -> list[str]:
        if self.sources_only:
            return []
        target = find_first(names, self._candidates("target"), where)
        answers = find_all(names, ANSWERS, where) if self._knows_layouts and not (target or self.target) else []
        answers = [name for name in answers if name != source]
        if len(answers) > 1 and not is_chat:
            raise InputError(f"{where}: the columns {answers} could each be the target. Name one with target_column.")
        target = target or next(iter(answers), None)
        if target is None:
            self._without_target(names, where, key, is_chat)
            return []
        chosen = [target]
        for wanted in self._named("target")[1:]:
            found = find(names, wanted, where)
            if found is not None:
                chosen.append(found)
            # Training needs only the first of several.
            elif self.split != "train":
                raise InputError(self.missing(names, "target", where, key, wanted))
        return chosen

    def _without_target(self, names: list[str], where: str, key: str, is_chat: bool) -> None:
        if self.target_required and (self.audio or key == "lang"):
            raise InputError(self.missing(names, "target", where, key))
        # A test set may have no references, so this is no error.
        is_expected = self.target or self.target_lang or _near_target(tuple(names))
        if not (self.target_required or is_chat) and is_expected:
            lack = f"{self.missing(names, 'target', where, key)} Without it there are no scores."
            self.remarks.setdefault("target", lack)

    def _filling(self, template: str, names: list[str], where: str) -> dict[str, str]:
        filling = {}
        for wanted in template_columns(template):
            found = find(names, wanted, where)
            if found is None:
                raise InputError(self.missing(names, "source", where, wanted=wanted))
            filling[wanted] = found
        return filling

    def _note_unused(self, names: tuple[str, ...], fields: Fields, where: str) -> None:
        read = {
            *fields.columns,
            *find_all(names, self.kept, where),
            *(self.audio.find(names, where).values() if self.audio else ()),
        }
        unused = [name for name in names if name.strip() and name not in read]
        if len(self.unused) < _KNOWN_SHAPES:
            self.unused.update(dict.fromkeys(unused))
        lost = [name for name in unused if is_among(name, _SAY_SOMETHING)]
        if lost and self._knows_layouts and not (fields.is_chat or fields.template):
            whole = r"\n\n".join(f"{{{name}}}" for name in (fields.source, *lost))
            self.remarks.setdefault(
                "context",
                f'{where}: the model will not see {", ".join(lost)}. To give it that, set source_template: "{whole}".',
            )


@lru_cache(maxsize=64)
def _near_target(names: tuple[str, ...]) -> bool:
    return any(difflib.get_close_matches(usual, names, n=1) for usual in ("target", "reference", "tgt"))
