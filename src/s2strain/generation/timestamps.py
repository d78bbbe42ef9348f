"""A Whisper that is trained on transcripts with marks of time must be asked for them too."""

from collections.abc import Collection

from transformers import GenerationConfig

from ..batching.targets import prepared_rows, targets_of
from ..logs import get_logger
from ..models.output_rules import without_prompt


def follow_marks(config: GenerationConfig, train: object, inherited: Collection[str], given: Collection[str]) -> bool:
    """Returns whether it had to change ``config``."""
    own = vars(config)
    no_marks = own.get("no_timestamps_token_id")
    if no_marks is None:
        return False
    rows = 0
    timed = 0
    latest_start = 0
    for target in targets_of(prepared_rows(train, sampled=False), decoder_only=False):
        rows += 1
        if no_marks not in target.ids:
            timed += 1
            latest_start = max(latest_start, without_prompt(target.ids, config)[0] - no_marks - 1)
    changes: dict[str, bool | int] = {}
    is_timed = 2 * timed > rows
    if rows and is_timed != bool(own.get("return_timestamps")):
        changes["return_timestamps"] = is_timed
    latest_allowed = own.get("max_initial_timestamp_index")
    if latest_allowed is not None and latest_start > latest_allowed:
        changes["max_initial_timestamp_index"] = latest_start
    may_change = {*inherited, *(name for name in changes if own.get(name) is None and name not in given)}
    changes = {name: value for name, value in changes.items() if name in may_change}
    if changes:
        own.update(changes)
        listed = " and ".join(f"{name}={value}" for name, value in changes.items())
        get_logger().info(f"{timed:,} of {rows:,} training transcripts have marks of time, so the model gets {listed}.")
    return bool(changes)
