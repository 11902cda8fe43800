"""The far end of `turns.side`: the main function of a side's script."""

import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


def serve(load: Callable[..., Callable[[Any], Any]]) -> None:
    """Loads with the settings that come first, and then answers each piece of work."""
    connection = Connection(int(sys.argv[1]))
    work = load(**connection.recv())
    connection.send(None)
    with suppress(EOFError):
        while True:
            connection.send(work(connection.recv()))
