"""The one place where these tests ask for a split's rows."""

from s2strain.config.job import UNNAMED, JobConfig
from s2strain.data.sources import find_source


def source_of(split="validation", **keys):
    """``keys`` are config keys."""
    return find_source(JobConfig.parse(keys).corpora(split)[UNNAMED])


def rows_of(source):
    return [(example.source, *(example.references or ())) for example in source.read() if example is not None]
