"""The one place where these tests ask for a split's rows."""

from s2strain.data.sources import DataSpec, find_source


def source_of(split="validation", **keys):
    """``keys`` are config keys."""
    return find_source(DataSpec(**keys), split)


def rows_of(source):
    return [(example.source, *(example.references or ())) for example in source.read() if example is not None]
