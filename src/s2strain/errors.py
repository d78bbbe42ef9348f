"""Users' mistakes, as opposed to our bugs. The command line gives a mistake one line, and a bug its traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something that the user can mend. The message names the cause and the cure.

    What is raised is also the built-in error that fits, such as ``ValueError`` or ``FileNotFoundError``.
    """


class InputError(UserError, ValueError):
    """A setting, a file's content or a combination of them cannot be used."""


class WrongTypeError(UserError, TypeError):
    pass


class MissingFileError(UserError, FileNotFoundError):
    pass


class MissingLibraryError(UserError, ImportError):
    pass


class StorageError(UserError, OSError):
    """A folder cannot be written to."""


class FolderInUseError(StorageError, BlockingIOError):
    pass


class DivergenceError(UserError, FloatingPointError):
    pass


@contextmanager
def checking_input(*also: type[Exception]) -> Iterator[None]:
    """Around a call in which another library checks the user's settings, so that its refusals are mistakes too.

    Args:
        also: What that library raises for them, besides ``ValueError`` and ``ImportError``.
    """
    refusals: tuple[type[Exception], ...] = (ValueError, *also)
    try:
        yield
    except UserError:
        raise
    except refusals as error:
        raise InputError(str(error)) from error
    except ImportError as error:
        raise MissingLibraryError(str(error)) from error
