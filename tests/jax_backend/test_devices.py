import json
from unittest import mock

import numpy as np
import pytest

from crosstune import UserError
from crosstune.backend import EngineOptions
from crosstune.testing import tiny_model
from crosstune_jax.backend import JaxBackend
from crosstune_jax.cluster import CLUSTER_VARIABLES
from crosstune_jax.sharding import axis_sizes
from tests.distributed import cluster
from tests.jax_backend import image_cases, reference
from tests.jax_backend.on_many_devices import run, run_on_images


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tiny_model(tmp_path_factory.mktemp("model"), vocab_size=96))


@pytest.fixture(scope="module")
def alone(folder):
    return {lora: run(folder, lora) for lora in (False, True)}


def run_processes(folder, cases, processes):
    """Each process's result for each case."""
    ended = cluster.run_program(
        "jax", processes, "tests.jax_backend.on_many_devices", folder, json.dumps(cases)
    )
    assert not any(status for status, _, _ in ended), "\n".join(log[-3000:] for _, _, log in ended)
    return [[json.loads(line) for line in out.splitlines() if line.startswith("{")] for _, out, _ in ended]


def assert_same(found, expected):
    np.testing.assert_allclose(found["steps"], expected["steps"], rtol=1e-4)
    np.testing.assert_allclose(found["logprobs"], expected["logprobs"], rtol=1e-4)
    assert found["text"] == expected["text"]


def test_four_devices_equal_one(folder, alone):
    cases = [
        {"devices": 4},
        {"devices": 4, "mesh": {"fsdp": -1, "tensor": 2}},
        {"devices": 4, "mesh": {"data": 2, "tensor": 2}, "lora": True},
        {"devices": 4, "mesh": {"data": 2, "fsdp": 2}},
    ]
    (results,) = run_processes(folder, cases, 1)
    assert [(each["replicas"], each["shards"]) for each in results] == [(4, 1), (2, 4), (2, 2), (4, 2)]
    for case, result in zip(cases, results, strict=True):
        assert_same(result, alone[case.get("lora", False)])


def test_two_processes_equal_one(folder, alone, tmp_path):
    reference.saved_model(tmp_path, image_cases.config_of("idefics3"))
    cases = [{"sharding": "fsdp"}, {"lora": True}, {"images": str(tmp_path)}]
    first, second = run_processes(folder, cases, 2)
    assert first == second
    assert [each["shards"] for each in first[:2]] == [2, 1]
    assert first[0]["gathered"] == [{"rank": ""}, {"rank": "é" * 9}]
    assert_same(first[0], alone[False])
    assert_same(first[1], alone[True])
    assert_same(first[2], run_on_images(str(tmp_path)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": {"model": 2}}, "axis 'model'"),
        ({"mesh": {"data": -1, "fsdp": -1}}, "only one may be -1"),
        ({"mesh": {"data": 0}}, "must be positive"),
        ({"mesh": {"tensor": 3, "data": -1}}, "the 4 device"),
        ({"mesh": {"fsdp": 4}, "sharding": "none"}, "contradicts"),
    ],
)
def test_a_mesh_that_cannot_be_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        axis_sizes(EngineOptions(**options), 4)


def test_ddp_timeout_is_how_long_a_process_waits_for_the_others_to_arrive(monkeypatch):
    for name, value in zip(CLUSTER_VARIABLES, ("127.0.0.1:1", "2", "0"), strict=True):
        monkeypatch.setenv(name, value)
    with mock.patch("jax.distributed.initialize", autospec=True) as initialize:
        JaxBackend().connect(EngineOptions(ddp_timeout=5))
    assert initialize.call_args.kwargs["initialization_timeout"] == 5


def test_half_a_cluster_is_refused(monkeypatch):
    monkeypatch.setenv("JAX_NUM_PROCESSES", "2")
    with pytest.raises(UserError, match="JAX_COORDINATOR_ADDRESS=''"):
        JaxBackend().connect(EngineOptions())
