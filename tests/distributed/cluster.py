"""Small clusters of CPU processes, on loopback."""

import contextlib
import json
import socket
from pathlib import Path

from tests.processes import Process

WORKER = Path(__file__).with_name("worker.py")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def environments(backend, processes):
    port = free_port()
    for rank in range(processes):
        if processes == 1:
            yield {}
        elif backend == "torch":
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(processes)}
            yield {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo", **place}
        else:
            place = {"JAX_PROCESS_ID": str(rank), "JAX_NUM_PROCESSES": str(processes)}
            yield {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{port}", **place}


def run_program(backend, processes, *command, homes=None):
    """Each process's exit status, stdout and stderr. `homes` gives each a working directory of its own."""
    with contextlib.ExitStack() as stack:
        children = [
            stack.enter_context(Process(*command, rank=rank, variables=place, cwd=homes and homes[rank]))
            for rank, place in enumerate(environments(backend, processes))
        ]
        return [child.result() for child in children]


def run(backend, processes, configs, folder, *, homes=None):
    """Each process's exit status and stderr."""
    (orders := folder / "configs.json").write_text(json.dumps(configs, default=str))
    results = run_program(backend, processes, WORKER, orders, homes=homes)
    return [(status, log) for status, _, log in results]


def run_well(*arguments):
    results = run(*arguments)
    assert not any(status for status, _ in results), "\n".join(log[-3000:] for _, log in results)
    return [log for _, log in results]
