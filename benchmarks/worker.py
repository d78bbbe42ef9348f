"""A process for measurements that is replaced when one fails, since an error on a GPU can spoil all later calls."""

import multiprocessing


class CallFailed(Exception):
    pass


def _serve(connection):
    """An exception prints its traceback and ends the process."""
    for function, arguments in iter(connection.recv, None):
        connection.send(function(*arguments))


class Worker:
    def __init__(self):
        self._process = None
        self._connection = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._process is not None:
            self._connection.send(None)
            # Time to remove its temporary files.
            self._process.join(10)
            self._kill()

    def call(self, function, *arguments, seconds):
        """The result, or ``CallFailed`` if the call raises, crashes or takes more than ``seconds``."""
        if self._process is None:
            self._start()
        self._connection.send((function, arguments))
        if not self._connection.poll(seconds):
            self._kill()
            raise CallFailed(f"not done after {seconds:.0f} s")
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            # The traceback is printed after the connection has closed.
            self._process.join(10)
            self._kill()
            raise CallFailed("failed") from None

    def _start(self):
        # CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()

    def _kill(self):
        self._process.kill()
        self._process.join()
        self._connection.close()
        self._process = None
