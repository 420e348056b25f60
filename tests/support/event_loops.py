"""Keeps one test's gRPC calls from failing the next test.

`grpc.aio` has one queue of completions for a whole process. A call may complete just after its
test's event loop has closed. Then whichever loop drains the queue raises "Event loop is closed".
"""

import asyncio


class _Loop(asyncio.SelectorEventLoop):
    def call_soon_threadsafe(self, callback, *arguments, **options):
        if self.is_closed() and getattr(callback, "__module__", None) == "grpc._cython.cygrpc":
            return None
        return super().call_soon_threadsafe(callback, *arguments, **options)


class DropLateCompletions(asyncio.DefaultEventLoopPolicy):
    def new_event_loop(self):
        return _Loop()
