"""Each check passes what is right, and names the fault of what is wrong."""

import itertools

import attrs
import numpy as np
import pytest

from crosstune import Registry, SFTTrainer, linear_loss
from crosstune.testing import check_backend, check_collator, check_packer, check_trainer
from crosstune_torch.backend import TorchBackend
from crosstune_torch.engine import TorchEngine
from tests.plugins.fixtures import own_registry  # noqa: F401

pytestmark = pytest.mark.usefixtures("own_registry")


class MixesUnits(SFTTrainer):
    def loss(self, outputs, xp):
        return outputs.logprobs**2 / xp.max(-outputs.logprobs)


class NotLinear(SFTTrainer):
    @linear_loss
    def loss(self, outputs, xp):
        return outputs.logprobs**2 - outputs.logprobs


class LearnsNothing(SFTTrainer):
    def loss(self, outputs, xp):
        return 0 * outputs.logprobs


class KeepsState(SFTTrainer):
    steps_seen = 0

    def on_step(self):
        self.steps_seen += 1

    def loss(self, outputs, xp):
        return -outputs.logprobs * 0.9**self.steps_seen


class TorchOnly(SFTTrainer):
    def loss(self, outputs, xp):
        return outputs.logprobs.neg()


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        (MixesUnits, "The layout changes the result"),
        (NotLinear, "declared `linear_loss`"),
        (LearnsNothing, "does not fall"),
        (KeepsState, "resumed on torch does not end as the unbroken"),
    ],
)
def test_a_wrong_trainer(trainer, message):
    with pytest.raises(AssertionError, match=message):
        check_trainer(trainer, backends=["torch"])


def test_a_trainer_that_runs_on_one_backend_only():
    with pytest.raises(AssertionError, match=r"could not run on jax.*AttributeError"):
        check_trainer(TorchOnly)


def test_a_trainer_that_differs_between_backends():
    Registry.register("trainer", "uneven")(SFTTrainer)
    Registry.register("trainer", "uneven", backend="torch")(KeepsState)
    with pytest.raises(AssertionError, match="The backends disagree"):
        check_trainer("uneven")


@pytest.mark.parametrize("packer", ["bfd", "bfd_split", "first_fit", "greedy", "wrapped"])
def test_the_built_in_packers(packer):
    check_packer(packer)


@pytest.mark.parametrize(
    ("packer", "message"),
    [
        (lambda lengths, capacity: [[i] for i in range(len(lengths)) if lengths[i] <= capacity], "left out"),
        (lambda lengths, capacity: [range(len(lengths))], "has room for"),
        (lambda lengths, capacity: [[i] for i in (0, *range(len(lengths)))], "2 times"),
        (lambda lengths, capacity: np.random.default_rng().permutation(len(lengths))[:, None], "other rows"),
    ],
)
def test_a_wrong_packer(packer, message):
    with pytest.raises(AssertionError, match=message):
        check_packer(packer)


def test_the_built_in_collators(backend):
    check_collator("default", backend=backend)


def spoiled(**changes):
    def collator(batch):
        padded = batch.padded(*(size + 4 for size in batch.sizes))
        return attrs.evolve(
            padded, **{name: change(getattr(padded, name)) for name, change in changes.items()}
        )

    return collator


@pytest.mark.parametrize(
    ("collator", "message"),
    [
        (spoiled(unit_weights=np.ones_like), "counts towards the loss"),
        (spoiled(ends=lambda ends: np.full_like(ends, len(ends))), "changed `ends`"),
        (spoiled(ends=lambda ends: np.pad(ends[:-1], (0, 1))), "not past itself"),
        (spoiled(position_ids=lambda ids: ids[:-1]), "made `position_ids`"),
        (spoiled(sequence_sources=lambda own: np.arange(len(own), dtype=own.dtype)), "empty sequence"),
        (spoiled(unit_values=lambda _: {}), "did not keep `unit_values"),
        (lambda batch, calls=itertools.count(500): batch.padded(next(calls)), "gave the sizes"),  # noqa: B008
        (lambda batch: attrs.asdict(batch), "not a Batch"),
    ],
)
def test_a_wrong_collator(collator, message):
    with pytest.raises(AssertionError, match=message):
        check_collator(collator)


class ScalesEachRound(TorchEngine):
    def accumulate(self, batches, *, scale, **rest):
        return super().accumulate(batches, scale=1 / batches[0].unit_weights.sum(), **rest)


class ForgetsMoments(TorchEngine):
    def load_optimizer_state(self, state, step):
        pass


class RenamesMoments(TorchEngine):
    def optimizer_state(self):
        return ((f"my.{name}", tensor) for name, tensor in super().optimizer_state())

    def load_optimizer_state(self, state, step):
        super().load_optimizer_state({name.removeprefix("my."): state[name] for name in state}, step)


class IgnoresThePrompt(TorchEngine):
    def generate(self, prompt, limit, choose):
        return super().generate(prompt[-1:], limit, choose)


def register_backend(engine):
    backend = type("Mine", (TorchBackend,), {"load": lambda self, task, cluster: engine(task, cluster)})
    Registry.do_register("backend", backend, "mine")
    Registry.do_register("optimizer", "crosstune_torch.optimizer:adamw", "adamw", backend="mine")


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (ScalesEachRound, "The backends disagree"),
        (ForgetsMoments, "resumed on mine"),
        (RenamesMoments, "that mine wrote does not continue on torch"),
        (IgnoresThePrompt, "`generate` on mine differs"),
    ],
)
def test_a_wrong_backend(engine, message):
    register_backend(engine)
    with pytest.raises(AssertionError, match=message):
        check_backend("mine")


def test_a_right_backend():
    register_backend(TorchEngine)
    check_backend("mine")
