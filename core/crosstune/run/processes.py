"""Keeps the processes of a run in step, even when one of them fails."""

import uuid
from collections.abc import Callable, Iterator
from typing import TypeVar

from crosstune.backend.engine import Cluster
from crosstune.errors import UserError
from crosstune.storage.disk import HIDDEN, DiskStore
from crosstune.storage.store import Store

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)

_EVERYWHERE = "Every process of the run stopped at this point."


def on_all(cluster: Cluster, action: Callable[[], T]) -> list[T]:
    """Run `action` on every process, and give each one's result, which must be JSON.

    If it raises on any process, it raises on all, so that none is left waiting for the others.
    """
    if cluster.processes == 1:
        return [action()]
    try:
        result = action()
    except (Exception, SystemExit) as error:
        source = "" if isinstance(error, UserError) else f"Process {cluster.rank}: {type(error).__name__}: "
        cluster.gather([None, f"{source}{error}"])
        raise everywhere(cluster, error)  # noqa: B904 - it is the same error
    outcomes = cluster.gather([result, None])
    if failures := [failure for _, failure in outcomes if failure is not None]:
        raise everywhere(cluster, UserError(failures[0]))
    return [result for result, _ in outcomes]


def on_main(cluster: Cluster, action: Callable[[], T]) -> T:
    """Run `action` on the main process. All get its result, or its error."""
    results: list[T] = on_all(cluster, lambda: action() if cluster.rank == 0 else None)  # type: ignore[arg-type, return-value]
    return results[0]


def dealt_out(cluster: Cluster, action: Callable[[str], T], items: list[str]) -> list[T]:
    """Run `action` on each item in one process only. All get the results, in no set order, or an error."""
    shares = on_all(cluster, lambda: list(map(action, items[cluster.rank :: cluster.processes])))
    return [result for share in shares for result in share]


def in_lockstep(cluster: Cluster, items: Iterator[T]) -> Iterator[T]:
    """`items`. If making one raises on any process, it raises on all."""
    made: list[T | None] = []
    while True:
        on_all(cluster, lambda: made.append(next(items, None)))
        if (item := made.pop()) is None:
            return
        yield item


def everywhere(cluster: Cluster, error: E) -> E:
    """Mark an error that every process raises at the same point, after which they can still save together."""
    if cluster.processes > 1:
        error.add_note(_EVERYWHERE)
    return error


def is_everywhere(cluster: Cluster, error: BaseException) -> bool:
    return cluster.processes == 1 or _EVERYWHERE in getattr(error, "__notes__", ())


def check_shared(cluster: Cluster, store: Store) -> None:
    """Refuse a local folder that some host can't see, where a resume would find no checkpoint."""
    if cluster.processes == 1 or not isinstance(store, DiskStore):
        return
    name = on_main(cluster, lambda: f"{HIDDEN}seen-{uuid.uuid4().hex}")
    on_main(cluster, lambda: store.write(name, b""))
    seen = cluster.gather(store.read(name) is not None)
    on_main(cluster, lambda: store.remove(name))
    if blind := [rank for rank, found in enumerate(seen) if not found]:
        raise UserError(
            f"{store.url} is not the same folder on every host: process {blind[0]} can't see what process 0 "
            "wrote. Use a shared disk, or a URL such as gs://bucket/run, as `output_dir`."
        )
