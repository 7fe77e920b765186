"""Results that another thread may yet have to supply, as `torch.futures` has them."""

import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Future(Generic[T]):
    """A value that is set once. Callbacks run on the thread that sets it, or at once if it is there."""

    def __init__(self, *, devices: Any = None) -> None:
        self._inner = concurrent.futures.Future[T]()
        self.done, self.wait = self._inner.done, self._inner.result
        self.set_result, self.set_exception = self._inner.set_result, self._inner.set_exception

    def value(self) -> T:
        """What `wait` gives, for a future that is done."""
        if not self.done():
            raise RuntimeError("this future has no value yet: use wait()")
        return self.wait()

    def add_done_callback(self, callback: Callable[["Future[T]"], Any]) -> None:
        """Call `callback(self)` once this future is done."""
        self._inner.add_done_callback(lambda _: callback(self))

    def then(self, callback: Callable[["Future[T]"], Any]) -> "Future":
        """The future of `callback(self)`."""
        following = Future[Any]()

        def follow(done: Future[T]) -> None:
            try:
                following.set_result(callback(done))
            except Exception as error:
                following.set_exception(error)

        self.add_done_callback(follow)
        return following


def collect_all(futures: Sequence[Future]) -> Future:
    """A future of this list, which is done once all its members are."""
    whole, waiting, lock = Future[list](), [*futures, None], threading.Lock()

    def count(_: Any) -> None:
        with lock:
            waiting.pop()
            is_last = not waiting
        if is_last:
            whole.set_result(list(futures))

    for future in futures:
        future.add_done_callback(count)
    count(None)
    return whole


def wait_all(futures: Sequence[Future]) -> list:
    """The value of each future."""
    return [future.wait() for future in futures]
