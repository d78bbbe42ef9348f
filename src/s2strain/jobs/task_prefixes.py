"""T5 is told what to do by a prefix, which its config names for each task that it has learnt."""

from transformers import PreTrainedConfig

from ..config.data import CorpusSettings
from ..escaping import printable
from ..logs import warn
from ..models.languages import same_language
from .corpora import JobSources


def warn_of_missing_prefix(model: PreTrainedConfig, sources: JobSources) -> None:
    """It is not simply applied, since a model that was tuned without it still has it in its config."""
    for name in sources.names("train"):
        corpus, rows = sources.found["train", name]
        if corpus.prompt.source_prefix is not None:
            continue
        prefix = _prefix_for(model, corpus)
        survey = sources.survey("train", name)
        if prefix is None or any(text.startswith(prefix.strip()) for text in survey.sources):
            continue
        warn(
            printable(
                f"{rows.name}: this model is told its languages by a prefix, and not by source_lang and target_lang. "
                f'Set source_prefix: "{prefix}", or "" to train without one.'
            )
        )


def _prefix_for(model: PreTrainedConfig, corpus: CorpusSettings) -> str | None:
    source = corpus.prompt.source_lang
    target = corpus.prompt.target_lang
    if not source or not target:
        return None
    tasks = getattr(model, "task_specific_params", None) or {}
    for task, options in tasks.items():
        own_source, is_translation, own_target = task.removeprefix("translation_").partition("_to_")
        if is_translation and same_language(own_source, source) and same_language(own_target, target):
            return options.get("prefix")
    return None
