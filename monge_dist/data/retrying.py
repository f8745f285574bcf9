"""Another try, after a growing pause, for requests to remote storage."""

import io
from collections.abc import Callable
from typing import IO, Any, TypeVar

from fsspec import AbstractFileSystem
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_random_exponential

from monge_dist.config.errors import MongeError

Result = TypeVar("Result")

ATTEMPTS = 16  # about two minutes of pauses
_FIRST_CONTACT_ATTEMPTS = 5  # a store that has never answered is more likely mistyped than down
_ANSWERS = (
    FileNotFoundError,
    FileExistsError,
    NotADirectoryError,
    IsADirectoryError,
    PermissionError,
    NotImplementedError,
    MongeError,
)
_reached: set[AbstractFileSystem] = set()


def with_retries(fs: AbstractFileSystem, request: Callable[[], Result], what: str) -> Result:
    attempts = ATTEMPTS if fs in _reached else _FIRST_CONTACT_ATTEMPTS
    try:
        result = Retrying(
            retry=retry_if_exception(_may_pass),
            stop=stop_after_attempt(attempts),
            wait=wait_random_exponential(0.05, max=30),
            reraise=True,
        )(request)
    except Exception as error:
        if _may_pass(error):
            raise MongeError(f"cannot {what} in {attempts} attempts: {error.__cause__ or error}") from error
        if isinstance(error, PermissionError | NotImplementedError) or not isinstance(error, _ANSWERS):
            raise MongeError(f"cannot {what}: {error}; check the credentials and the permissions") from error
        raise
    _reached.add(fs)
    return result


def _may_pass(error: BaseException) -> bool:
    """Each storage library has its own exceptions, so all but a clear answer may."""
    # Over HTTP, fsspec wraps any failure in a FileNotFoundError.
    cause = error.__cause__ if "aiohttp" in type(error.__cause__).__module__ else error
    if isinstance(status := getattr(cause, "status", None), int):
        return status >= 500 or status in (408, 429)
    return isinstance(cause, Exception) and not isinstance(cause, _ANSWERS)


class ResumingReader(io.RawIOBase):
    """A remote file whose reads go on from where a failed one began."""

    def __init__(self, file: IO[bytes], retry: Callable[[Callable[[], bytes]], bytes]) -> None:
        self.file, self.retry = file, retry

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.file.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.file.seek(offset, whence)
        return self.tell()

    def tell(self) -> int:
        return self.file.tell()

    def readinto(self, buffer: Any) -> int:
        position = self.tell()

        def read() -> bytes:
            if self.tell() != position:
                self.seek(position)
            return self.file.read(len(buffer))

        content = self.retry(read)
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        self.file.close()
        super().close()
