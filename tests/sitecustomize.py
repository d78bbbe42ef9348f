"""Python runs this in each process that a test starts, since this folder is on its path."""

import light_gc  # noqa: F401
