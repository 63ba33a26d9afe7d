"""Small clusters of CPU processes, on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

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


def run(backend, processes, configs, folder, *, homes=None):
    """Each process's exit status and stderr. `homes` gives each a working directory of its own."""
    (orders := folder / "configs.json").write_text(json.dumps(configs, default=str))
    logs = [folder / f"rank-{rank}.log" for rank in range(processes)]
    children = []
    try:
        for rank, extra in enumerate(environments(backend, processes)):
            with logs[rank].open("w") as log:
                environment = os.environ | {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"} | extra
                home = homes and homes[rank]
                children.append(
                    subprocess.Popen([sys.executable, WORKER, orders], env=environment, stderr=log, cwd=home)
                )
        return [(child.wait(600), log.read_text()) for child, log in zip(children, logs, strict=True)]
    finally:
        for child in children:
            child.kill()


def run_well(*arguments):
    results = run(*arguments)
    assert not any(status for status, _ in results), "\n".join(log[-3000:] for _, log in results)
    return [log for _, log in results]
