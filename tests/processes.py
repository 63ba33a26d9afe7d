"""Runs a module or a script without its ten seconds of imports, by forking a server that has done them.

The fork has touched no device, and ends as a program does, with its exit handlers. Each rank has a server of
its own, so ranks share no hash seed or random state. A test of what a program imports, or of a variable that
is read on import, needs `subprocess`.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
ON_CPU = {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
PRELOADED = ["crosstune_torch.backend", "crosstune_jax.backend", "crosstune.run.train", "peft", "pytest"]
PRELOADED += ["transformers.models.llama.modeling_llama", "torch.distributed.fsdp"]
# PEFT imports bitsandbytes, which imports these.
PRELOADED += ["torch._inductor.compile_fx", "torch._dynamo.backends.debugging"]


class Process:
    """One at a time for each `rank`. Leaving the `with` block kills it, if it still runs."""

    def __init__(self, program, *arguments, rank=0, variables=(), cwd=None):
        self._server, self._status = _server(rank), None
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        environment = os.environ | ON_CPU | dict(variables)
        order = [list(map(str, (program, *arguments))), environment, cwd or Path.cwd(), self._outputs]
        print(json.dumps(order, default=str), file=self._server.stdin, flush=True)

    @functools.cached_property
    def pid(self):
        return self._answer(600)

    def result(self, timeout=600):
        """Its exit status, stdout and stderr."""
        if self.pid and self._status is None:
            self._status = self._answer(timeout)
        return self._status, *(path.read_text() for path in self._outputs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self._answer(60)
        self._folder.cleanup()

    def _answer(self, timeout):
        """A number of fixed width, unbuffered, so that reading one never swallows the next."""
        if not select.select([self._server.stdout], [], [], timeout)[0]:
            raise TimeoutError(f"No answer in {timeout} s.")
        return int(os.read(self._server.stdout.fileno(), 16))


def output_of(program, *arguments, **options):
    with Process(program, *arguments, **options) as process:
        status, out, err = process.result()
    assert status == 0, err[-3000:]
    return out


@functools.cache
def _server(rank):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, env=os.environ | ON_CPU, **pipes)
    atexit.register(server.communicate)
    return server


def _serve():
    """Answers each order with a process id, and then an exit status. Only a fork gets the order back."""
    answers = os.dup(1)
    os.dup2(2, 1)
    gc.disable()
    for name in PRELOADED:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()
    gc.set_threshold(100_000)  # As in conftest.py.
    gc.enable()
    for line in sys.stdin:
        if not (pid := os.fork()):
            os.close(answers)
            return json.loads(line)
        os.write(answers, b"%16d" % pid)
        os.write(answers, b"%16d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _become(command, environment, cwd, outputs, inherited):
    for descriptor, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), descriptor)
    os.chdir(cwd)
    for name in inherited:
        os.environ.pop(name, None)
    os.environ.update(environment)
    sys.argv, tempfile.tempdir = command, None
    if command[0].endswith(".py"):
        runpy.run_path(command[0], run_name="__main__")
    else:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    inherited = list(os.environ)  # What imports add to these stays.
    _become(*_serve(), inherited)
