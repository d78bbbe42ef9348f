"""The flags of predict, compare and export, typed as a config's keys are."""

from collections.abc import Mapping

from ..config.data import ReadingSettings
from ..config.inference import PredictorOptions
from ..config.job import job_aliases
from ..config.keys import Values
from ..config.values import KeyTypes, types_of


def read_flags(flags: list[str], types: Mapping[str, object]) -> Values:
    aliases = {**job_aliases(), "per_device_eval_batch_size": "batch_size"}
    given = KeyTypes({**types_of(ReadingSettings), **types}, aliases).read_flags(flags)
    # Unset, the run's would be used.
    if given.get("source_prefix", "") is None:
        given["source_prefix"] = ""
    return given


def model_flags() -> dict[str, object]:
    from ..generation.options import option_names

    return {
        **dict.fromkeys(option_names(), object),
        **dict.fromkeys(("max_new_tokens", "num_beams", "num_return_sequences"), int),
        **{"do_sample": bool, "return_timestamps": bool, "generation_config": dict | str},
        **types_of(PredictorOptions),
        **dict.fromkeys(("device", "dtype", "autocast"), str),
    }
