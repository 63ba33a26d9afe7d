"""The real training step, compiled for TPU slices that aren't here. Run with no network: `make test-tpu`."""

import importlib.util
import socket

import pytest

from crosstune import UserError
from crosstune_jax import backend, cluster, topology
from tests.jax_backend.tpu_steps import KERNELS, SMALL, TASKS, task_for

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason='needs libtpu: pip install ".[tpu]"'),
    pytest.mark.skipif(
        [name for _, name in socket.if_nameindex()] != ["lo"],
        reason="loads libtpu only where there is no network: run under `unshare -n`",
    ),
]


@pytest.fixture(autouse=True)
def quick_compiles():
    """Memory figures mean something only with the compiler's usual optimisations."""


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_the_step_compiles_for_a_v5e_slice_with_the_splash_kernel(task):
    devices, memory = topology.described_devices("v5e:2x2")
    step, _ = backend.outline_step(
        task, cluster.describe(devices, task.options, memory), devices, present=False
    )
    compiled = topology.lower(step, task.options, 1024)[0].compile().as_text()
    for kernel in KERNELS:
        assert kernel in compiled


def test_plan_gives_the_compilers_figure():
    (described, whole), (_, sharded) = (
        backend.JaxBackend().plan(task_for(sharding=sharding), "v5e:2x2", 1024)
        for sharding in ("none", "fsdp")
    )
    assert (described.devices, described.replicas, whole.shards, sharded.shards) == (4, 4, 1, 4)
    assert whole.budget.state_bytes == 16 * whole.parameters < whole.compiled_bytes < described.device_memory
    assert sharded.budget.state_bytes < sharded.compiled_bytes < whole.compiled_bytes


def test_plan_gives_a_figure_for_a_model_that_does_not_fit():
    task = task_for(
        sizes={**SMALL, "hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 32},
        sharding="none",
    )
    described, footprint = backend.JaxBackend().plan(task, "v5e:2x2", 1024)
    assert footprint.compiled_bytes > footprint.budget.state_bytes > described.device_memory


@pytest.mark.parametrize("name", ["v9:2x2", "v5e", "v5e:3x7"])
def test_an_unknown_topology_is_refused(name):
    with pytest.raises(UserError, match="topology"):
        backend.JaxBackend().plan(task_for(), name, 1024)
