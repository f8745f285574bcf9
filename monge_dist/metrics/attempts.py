"""One failing baseline, metric or figure does not cost the rest of a report."""

from collections.abc import Iterator
from contextlib import contextmanager

from monge_dist.config.errors import describe


@contextmanager
def attempt(what: str, not_computed: dict[str, str]) -> Iterator[None]:
    """If the block fails, `not_computed` gets the cause."""
    try:
        yield
    except Exception as error:
        not_computed[what] = f"it failed: {describe(error).rstrip('.')}"
