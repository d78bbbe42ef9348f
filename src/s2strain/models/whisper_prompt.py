"""The tokens that tell Whisper its language and its task."""

from dataclasses import dataclass

from transformers import GenerationConfig

from ..errors import InputError
from .whisper_languages import advice_for, language_code

TRANSCRIBE = "transcribe"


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
            known = [token.strip("<|>") for token in self.languages]
            raise InputError(f"Whisper has no language {language!r}. {advice_for(str(language), known)}")
        if task not in self.tasks:
            raise InputError(f"The task must be {' or '.join(self.tasks)}, but is {task!r}.")
        if not code:
            return {"task": task}
        return {"language": code, "task": task}

    def ids(self, options: dict[str, str], timed: bool = False) -> list[int]:
        """What labels begin with. The model puts the start token before them."""
        ids = [self.languages[f"<|{options['language']}|>"], self.tasks[options["task"]]] if options else []
        return ids if timed else [*ids, self.no_timestamps]

    def mark(self, step: int) -> int:
        """The marks of time follow the last special token, also where the tokenizer does not list them."""
        return self.no_timestamps + 1 + step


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
