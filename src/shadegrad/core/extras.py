"""Names the extra that a missing package belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager

from shadegrad.core.errors import Error


class MissingExtra(Error, ModuleNotFoundError):
    """A package of one of the extras is not installed."""


@contextmanager
def needs(extra: str, user: str, caveat: str = "") -> Iterator[None]:
    try:
        yield
    except MissingExtra:
        raise
    except ModuleNotFoundError as error:
        advice = f'which the `{extra}` extra has; in a checkout, run pip install ".[{extra}]"'
        advice += f". {caveat}" * bool(caveat)
        raise MissingExtra(f"{user} needs {error.name}, {advice}", name=error.name) from None
