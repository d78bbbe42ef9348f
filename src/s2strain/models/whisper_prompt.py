"""The tokens that tell Whisper its language and its task."""

import re
from dataclasses import dataclass

from transformers import GenerationConfig
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from ..config.checks import did_you_mean
from ..errors import InputError

TRANSCRIBE = "transcribe"


def language_code(name: str) -> str:
    """From "French", "fr", "fr-CA" or "<|fr|>"."""
    plain = name.strip().strip("<|>").lower()
    return TO_LANGUAGE_CODE.get(plain) or re.split("[-_]", plain)[0]


@dataclass(frozen=True)
class WhisperPrompt:
    """The tables are empty for a model that knows English alone."""

    languages: dict[str, int]
    tasks: dict[str, int]
    no_timestamps: int

    @classmethod
    def of(cls, config: GenerationConfig) -> "WhisperPrompt":
        own = vars(config)
        if "no_timestamps_token_id" not in own:
            raise InputError(
                "This Whisper's generation_config.json is missing or outdated. Copy that of its base model over it."
            )
        tables = own if own.get("is_multilingual") else {}
        return cls(tables.get("lang_to_id") or {}, tables.get("task_to_id") or {}, own["no_timestamps_token_id"])

    def options(self, language: str | None, task: str | None) -> dict[str, str]:
        """For ``generate``, checked. Without a language, Whisper detects it."""
        code = language_code(language) if language else language
        task = (task or TRANSCRIBE).strip().lower()
        if not self.languages:
            if code not in (None, "en") or task != TRANSCRIBE:
                raise InputError("This Whisper only transcribes English. Drop language and task, or choose another.")
            return {}
        if code and f"<|{code}|>" not in self.languages:
            raise InputError(f"Whisper has no language {language!r}.{did_you_mean(code, TO_LANGUAGE_CODE)}")
        if task not in self.tasks:
            raise InputError(f"The task must be {' or '.join(self.tasks)}, but is {task!r}.")
        if not code:
            return {"task": task}
        return {"language": code, "task": task}

    def ids(self, options: dict[str, str]) -> list[int]:
        """What labels begin with. The model puts the start token before them."""
        if not options:
            return [self.no_timestamps]
        return [self.languages[f"<|{options['language']}|>"], self.tasks[options["task"]], self.no_timestamps]


def set_prompt(config: GenerationConfig, language: str | None, task: str | None) -> None:
    """So that a plain ``generate`` follows them. What is not given stays as the model has it."""
    own = vars(config)
    options = WhisperPrompt.of(config).options(language or own.get("language"), task or own.get("task"))
    # An older way to say the same, which would otherwise win or warn.
    own.update(options, forced_decoder_ids=None)


def replace_prompt(config: GenerationConfig, language: str | None, task: str | None) -> None:
    """For training, whose labels take nothing from what the model was tuned for before."""
    vars(config).pop("language", None)
    set_prompt(config, language, task or TRANSCRIBE)
