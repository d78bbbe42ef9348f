"""The model card. It gives no path of the machine, and quotes no row of the data."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from ...arguments import Seq2SeqTrainingArguments
from ...config.data import PromptSettings
from ...config.keys import Trait, Values
from ...escaping import markdown_table, markdown_text, to_json
from ...key_table import with_trait
from ...metrics.scored import UNSEEN
from ...models.kinds import Kind
from ...types import Options
from .snippet import snippet

_LANGUAGES = ("source_lang", "target_lang", "language")


def shown(score: float) -> str:
    """As in a run's result files. Rounding those again could move the last digit."""
    return f"{score:.5g}"


class SplitScores(NamedTuple):
    split: str
    data: str
    rows: int | None
    values: dict[str, float]
    signatures: list[str]
    name: str = ""
    """Of the set, if there are several."""
    seen_rows: int = 0

    def rows_of(self, key: str) -> str:
        rows = self.rows and self.rows - self.seen_rows * key.endswith(UNSEEN)
        return f"{rows:,}" if rows else ""


def _leak(scores: SplitScores) -> str:
    others = " The unseen scores leave them out." * any(key.endswith(UNSEEN) for key in scores.values)
    return f"The model was trained on {scores.seen_rows:,} of the {scores.rows:,} rows of {scores.data}.{others}"


@dataclass(frozen=True)
class Card:
    """
    Args:
        base: The model that was fine-tuned, which is on the Hub if ``base_on_hub``.
        weights: Words for which ones these are.
        config: The run's.
        settings: Those that the outputs depend on.
        example: The prefix and languages for the snippet, if the settings leave them open.
        loader, source_code, reasoning: As ``snippet`` takes them.
        corpora: Of a mixture, each one's prefix and languages.
    """

    name: str
    base: str | None
    base_on_hub: bool
    weights: str
    data: str | None
    config: Options
    settings: Options
    example: Options
    kind: Kind
    loader: str
    source_code: str | None
    reasoning: str | None
    corpora: dict[str, Values]
    scores: list[SplitScores]

    def save(self, path: Path) -> None:
        ModelCard(f"---\n{self._metadata().to_yaml()}\n---\n\n{self._text()}\n").save(path)

    def _metadata(self) -> ModelCardData:
        # The Hub takes ISO codes alone, with which mBART's en_XX and NLLB's eng_Latn begin.
        named = (own.get(key) or "" for own in (self.settings, *self.corpora.values()) for key in _LANGUAGES)
        codes = (re.match(r"[a-z]{2,3}(?![a-z])", name) for name in named)
        languages = list(dict.fromkeys(code[0] for code in codes if code))
        task = self._task(languages)
        results = [
            EvalResult(task or "text-generation", own.data, own.data, key, float(shown(value)), dataset_split=own.split)
            for own in self.scores
            for key, value in own.values.items()
        ]
        dataset = self.config.get("dataset_name")
        return ModelCardData(
            base_model=self.base if self.base_on_hub else None,
            datasets=[dataset] if dataset and self.data == f"{dataset} (train)" else None,
            eval_results=results or None,
            language=languages or None,
            library_name="transformers",
            model_name=self.name,
            tags=[*filter(None, [task]), "s2strain"],
        )

    def _task(self, languages: list[str]) -> str | None:
        if self.kind is Kind.SPEECH:
            return "automatic-speech-recognition"
        prefix = self.settings.get("source_prefix", "").lower()
        if len(languages) > 1 or prefix.startswith("translate"):
            return "translation"
        return "summarization" if prefix.startswith("summari") else None

    def _text(self) -> str:
        origin = f"{self.base or 'A model'}{f', fine-tuned on {self.data}' if self.data else ''}. {self.weights}"
        code = snippet(
            self.name, self.kind, self.loader, {**self.settings, **self.example}, self.source_code, self.reasoning
        )
        parts = [
            f"# {markdown_text(self.name)}",
            markdown_text(origin.strip()),
            "## Use",
            f"```python\n{code}\n```",
        ]
        template = self.settings.get("source_template")
        if template:
            parts.append(markdown_text(f"Each text was made from a row's columns, as {to_json(template)}."))
        keys = [key for key in PromptSettings.names() if any(own.get(key) for own in self.corpora.values())]
        if keys:
            rows = [[name, *(to_json(own.get(key, "")) for key in keys)] for name, own in self.corpora.items()]
            parts += ["## Corpora", markdown_table(["corpus", *keys], rows)]
        if self.scores:
            rows = [
                [own.split, own.data, own.rows_of(key), key, shown(value)]
                for own in self.scores
                for key, value in own.values.items()
            ]
            signatures = dict.fromkeys(signature for own in self.scores for signature in own.signatures)
            parts += ["## Scores", markdown_table(["split", "data", "rows", "metric", "score"], rows)]
            parts += [markdown_text(_leak(own)) for own in self.scores if own.seen_rows]
            parts.append("\n".join(f"- {markdown_text(signature)}" for signature in signatures))
        training = {key: self.config[key] for key in with_trait(Trait.ON_CARD) if self.config.get(key) is not None}
        teacher = self.config.get("teacher")
        if teacher:
            defaults = {
                key: getattr(Seq2SeqTrainingArguments, key) for key in ("distill_weight", "distill_temperature")
            }
            training = {"teacher": Path(teacher).name, **defaults, **training}
        for title, settings in (("Generation", self.settings), ("Training", training)):
            rows = [[key, to_json(value)] for key, value in settings.items() if value not in (None, "")]
            if rows:
                parts += [f"## {title}", markdown_table(["setting", "value"], rows)]
        return "\n\n".join(parts)
