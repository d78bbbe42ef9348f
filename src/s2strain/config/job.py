"""A whole config, parsed into its groups."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations
from typing import Annotated

from .choices import Inheritance, RunChoices
from .data import (
    ColumnSettings,
    CorpusSettings,
    DatasetSettings,
    FileSettings,
    LengthSettings,
    PromptSettings,
    ReadingSettings,
)
from .keys import AtLeastOne, Effect, Key, Settings, Trait, Values
from .model import ModelSettings, ModelUsage

SPLITS = ("train", "validation", "test")
UNNAMED = ""
"""The name of a split's one corpus, if it has no sets."""


def _scoring(help: str, traits: Trait = Trait.NONE) -> Key:
    return Key(help, Effect.SCORING, Trait.OF_SCORING | traits)


class ScoringSettings(Settings):
    metrics: Annotated[
        list[str] | None,
        _scoring(
            "Of bleu, chrf, chrf++, ter, rouge, wer, cer and exact_match; a metric of evaluate; or module:function. "
            "Default: those that suit the data."
        ),
    ] = None
    bleu_tokenizer: Annotated[
        str | None,
        _scoring("One of sacreBLEU's, such as intl or flores200. Default: the language's.", Trait.DECIDES_SCORES),
    ] = None
    whisper_normalizer: Annotated[
        bool,
        _scoring(
            "Score without case and punctuation, and English with unified spellings and numbers.", Trait.DECIDES_SCORES
        ),
    ] = False
    use_stemmer: Annotated[bool, _scoring("Stem English words for ROUGE.", Trait.DECIDES_SCORES)] = True
    confidence: Annotated[bool, _scoring("Add a 95% interval to each score.")] = False


class RunSettings(Settings):
    early_stopping_patience: Annotated[
        int | None,
        AtLeastOne,
        Key(
            "End the run after this many evaluations in a row without a new best. A sweep ignores it.",
            Effect.LENGTH,
            Trait.ON_CARD,
        ),
    ] = None
    xla_launch: Annotated[
        bool, Key("Start one process for each XLA device, with torch_xla.launch.", Effect.HARMLESS)
    ] = False
    sweep_trials: Annotated[int, AtLeastOne, Key("Trials in a sweep, over all its runs.", Effect.HARMLESS)] = 20
    sweep_space: Annotated[
        dict[str, object] | None, Key("key: [choices] or key: {low, high, log}.", Effect.HARMLESS)
    ] = None


GROUPS: tuple[type[Settings], ...] = (
    ModelSettings,
    FileSettings,
    ReadingSettings,
    PromptSettings,
    LengthSettings,
    ScoringSettings,
    RunSettings,
)


@cache
def job_keys() -> dict[str, Key]:
    """Every key of a config that is no training argument."""
    return {name: key for group in GROUPS for name, key in group.declared().items()}


def job_aliases() -> dict[str, str]:
    return {alias: name for name, key in job_keys().items() for alias in key.aliases}


def with_own_names(given: Values) -> Values:
    aliases = job_aliases()
    return {aliases.get(name, name): value for name, value in given.items()}


@dataclass(frozen=True)
class JobConfig:
    """
    Args:
        values: All keys that are set, the training arguments among them.
        handed_on: Those of them that come from the model that the run started from.
        inherited: From the run that this job continues, if it does.
        choices: Those that it inherited, with any that this job has made.
    """

    values: Values
    handed_on: frozenset[str]
    inherited: Inheritance
    choices: RunChoices
    model: ModelSettings
    files: FileSettings
    reading: ReadingSettings
    prompt: PromptSettings
    lengths: LengthSettings
    scoring: ScoringSettings
    run: RunSettings

    @classmethod
    def parse(
        cls, values: Values, handed_on: frozenset[str] = frozenset(), inherited: Inheritance | None = None
    ) -> "JobConfig":
        inherited = inherited or Inheritance()
        return cls(
            values=values,
            handed_on=handed_on,
            inherited=inherited,
            choices=inherited.choices or RunChoices(),
            model=ModelSettings.of(values),
            files=FileSettings.of(values),
            reading=ReadingSettings.of(values),
            prompt=PromptSettings.of(values),
            lengths=LengthSettings.of(values),
            scoring=ScoringSettings.of(values),
            run=RunSettings.of(values),
        )

    def updated(self, changes: Values) -> "JobConfig":
        return self.parse({**self.values, **changes}, self.handed_on, self.inherited).with_choices(self.choices)

    def with_choices(self, choices: RunChoices) -> "JobConfig":
        return replace(self, choices=choices)

    @property
    def row_rules(self) -> int:
        return self.choices.row_rules

    @property
    def training_arguments(self) -> Values:
        return {name: value for name, value in self.values.items() if name not in job_keys()}

    def corpora(self, split: str) -> dict[str, CorpusSettings]:
        """By name. Without sets, the split is the one that is ``UNNAMED``."""
        if split == "validation" and self.files.validation_size:
            held_out = {"split": split, "max_samples": self.files.max_eval_samples}
            return {name: own.updated(held_out) for name, own in self.corpora("train").items()}
        whole = CorpusSettings(
            validation_size=self.files.validation_size if split == "train" else None,
            split=split,
            file=getattr(self.files, f"{split}_file"),
            target_file=getattr(self.files, f"{split}_target_file"),
            max_samples=self.files.max_rows(split),
            dataset_name=self.files.dataset_name,
            dataset_config_name=self.files.dataset_config_name,
            demo_data=self.files.demo_data,
            reading=self.reading,
            prompt=self.prompt,
            handed_on=self.handed_on,
            cache_dir=self.model.cache_dir,
            row_rules=self.row_rules,
        )
        sets = {name: self._set(whole, name, own) for name, own in self.files.sets(split).items()}
        return sets or {UNNAMED: whole}

    def _set(self, whole: CorpusSettings, name: str, own: Values) -> CorpusSettings:
        namesake = self.files.sets("train").get(name, {})
        shared = {key: namesake[key] for key in (*PromptSettings.names(), *ColumnSettings.names()) if key in namesake}
        keys = {**shared, **own}
        # A set's own way to find its source takes the place of the other.
        for key, other in permutations(("source_column", "source_template")):
            if own.get(key) or (keys.get(key) and not own.get(other)):
                keys[other] = own.get(other)
        return whole.updated(
            {
                "dataset_name": None,
                "demo_data": False,
                **{
                    key: own[key]
                    for key in ("file", "target_file", "max_samples", *DatasetSettings.names())
                    if key in own
                },
                "reading": whole.reading.updated(keys),
                "prompt": whole.prompt.updated(keys),
                "handed_on": self.handed_on - keys.keys(),
            }
        )

    def prompts(self, split: str = "train") -> dict[str, PromptSettings]:
        """Of each of the split's sets, if it has any."""
        sets = self.corpora(split).items()
        return {name: own.prompt.over(PromptSettings(source_prefix="")) for name, own in sets if name != UNNAMED}

    def with_shared_prompt(self) -> "JobConfig":
        """What all training sets agree on holds for other data too."""
        shared = PromptSettings.shared_by(self.prompts().values()).known()
        added = {key: value for key, value in shared.items() if value and not self.values.get(key)}
        return replace(self, values={**self.values, **added}, prompt=self.prompt.updated(added))

    @property
    def keys_for_other_data(self) -> set[str]:
        """The keys that every training set has for itself, so that the config's own do not touch training."""
        sets = self.files.sets("train").values()
        return {key for key in PromptSettings.names() if sets and all(key in own for own in sets)}

    @property
    def usage(self) -> ModelUsage:
        """Of the model that this config trains."""
        corpora = self.prompts()
        prompt = self.prompt
        if len({own.prefix for own in corpora.values()}) < 2:
            prompt = prompt.over(PromptSettings(source_prefix=""))
        values = {**self.values, **dict(self.lengths), **dict(prompt)}
        if self.row_rules == 1 and values["max_target_length"] == self.inherited.handed_on.get("max_target_length"):
            # That was a default, which nobody asked for and which a new run must not get.
            values["max_target_length"] = None
        # The job knows these, which follow from other keys too.
        values |= {"model_dtype": None, "load_in_4bit": False}
        return ModelUsage.of({**values, "corpora": corpora or None, "row_rules": self.row_rules})
