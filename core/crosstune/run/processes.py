"""Keeps the processes of a run in step around what only the main one does."""

import uuid
from collections.abc import Callable
from typing import TypeVar

from crosstune.engine import Cluster
from crosstune.errors import UserError
from crosstune.storage.store import HIDDEN, DiskStore, Store

T = TypeVar("T")


def on_main(cluster: Cluster, action: Callable[[], T]) -> T:
    """Run `action` on the main process. All get its result, which must be JSON, or its `UserError`."""
    if cluster.processes == 1:
        return action()
    result, failure = None, None
    if cluster.rank == 0:
        try:
            result = action()
        except UserError as error:
            failure = str(error)
    shared: T
    shared, failure = cluster.gather([result, failure])[0]
    if failure is not None:
        raise UserError(failure)
    return shared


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
