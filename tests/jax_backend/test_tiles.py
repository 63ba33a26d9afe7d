"""In a long micro-batch whose layers are recomputed, the MLP runs a tile of tokens at a time."""

import jax
import numpy as np
import pytest

from crosstune.backend import Lora
from crosstune_jax import backend, cluster, topology
from crosstune_jax.mode import Mode
from crosstune_jax.models import feed_forward
from tests.jax_backend import cases, reference


def test_loss_and_gradients_equal_those_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(feed_forward, "TILE", 50)
    model, spec = reference.saved_model(tmp_path, cases.tiny_config())
    samples = [cases.sample(ids) for ids in cases.branching_ids()]
    engine, loss = (
        cases.make_engine(spec, gradient_checkpointing=True),
        -reference.all_logprobs(model, samples).sum(),
    )
    assert cases.take_step(engine, [cases.batch_of(samples, share=True)])[0] == pytest.approx(
        loss.item(), rel=1e-5
    )
    cases.assert_each_close(cases.first_gradients(engine), reference.gradients(model, loss))


def test_each_tile_has_its_own_dropout_and_the_same_in_both_passes(monkeypatch):
    monkeypatch.setattr(feed_forward, "TILE", 32)

    def dropped(x):
        return feed_forward._in_tiles(lambda x, mode: mode.dropout(x, 0.5), x, Mode(seed=jax.random.key(0)))

    ones = np.ones((1, 64, 8), np.float32)
    y, pull = jax.vjp(dropped, ones)
    np.testing.assert_array_equal(pull(ones)[0], y)
    assert (y[:, 0::2] != y[:, 1::2]).any()


def test_tiles_take_less_memory(monkeypatch):
    spec = cases.initial_spec(lora=Lora(rank=2, alpha=2), intermediate_size=1024)
    task, devices = cases.make_task(spec, gradient_checkpointing=True), jax.devices()[:1]
    step, _ = backend.outline_step(task, cluster.describe(devices, task.options), devices, present=False)

    def scratch_bytes(tile):
        monkeypatch.setattr(feed_forward, "TILE", tile)
        return topology.lower(step, task.options, 4096)[0].compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(256) < scratch_bytes(4096) / 2
