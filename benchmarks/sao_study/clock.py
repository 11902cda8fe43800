"""An event loop that skips the time in which everything waits for a tool."""

import asyncio
import selectors


class SkippingLoop(asyncio.SelectorEventLoop):
    """Its clock stands still while any code runs, here or on a thread. Otherwise it jumps to the next timer."""

    def __init__(self) -> None:
        self._now, self._on_threads = 0.0, set()
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                if timeout and not loop._on_threads:
                    loop._now, timeout = loop._now + timeout, 0
                return super().select(None if timeout else timeout)

        super().__init__(Selector())

    def time(self) -> float:
        return self._now

    def run_in_executor(self, executor, func, *args):
        self._on_threads.add(future := super().run_in_executor(executor, func, *args))
        future.add_done_callback(self._on_threads.discard)
        return future
