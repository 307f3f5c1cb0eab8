"""A client of a Dask scheduler, for the command line."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxjm.errors import ArgumentError

PARTS_PER_WORKER = 2  # one being worked on, and one on its way


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """Yields the client, which is Dask's default meanwhile; or None, if there is no address."""
    if address is None:
        yield None
        return
    try:
        import dask
        from distributed import Client
    except ImportError:
        raise ArgumentError("--scheduler needs Dask. Install jaxjm with its dask extra.") from None
    # The rows travel inside the tasks on purpose: only then can a lost worker's be sent again.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
        try:
            client = Client(address)
        except (OSError, ValueError) as error:
            raise ArgumentError(
                f"Cannot reach a Dask scheduler at {address!r}: {error}. Check --scheduler."
            ) from None
        with client:
            yield client


def least_parts(client: Any) -> int:
    return PARTS_PER_WORKER * max(1, len(client.nthreads()))


def spread_over(client: Any, table: Any) -> Any:
    """A pandas table as a Dask frame, with its types as they are."""
    import dask
    import dask.dataframe as dd

    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_pandas(table, npartitions=least_parts(client), sort=False)
