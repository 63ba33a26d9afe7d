"""Each of DPO's losses against TRL's own code."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from crosstune import Batch, UserError, option, options
from crosstune.backend import Objective
from crosstune.testing import tiny_pairs, tiny_tokenizer
from crosstune_preference import DPOConfig, DPOTrainer
from crosstune_preference.losses import LOSSES

trl = pytest.importorskip("trl")

TEXTS = [{key: turns[0]["content"] for key, turns in pair.items()} for pair in tiny_pairs(4)]
LENGTHS = [3, 5, 6, 2, 4, 4, 1, 6]
"""Of each pair's chosen answer, and then its rejected one."""
LOGPROBS, REFERENCE = -np.random.default_rng(0).gamma(2, 0.5, (2, sum(LENGTHS))).astype(np.float32)
SMOOTHED = {"label_smoothing": 0.2}
CASES = [{"loss_type": name} for name in LOSSES if name != "exo_pair"]
CASES += [{"loss_type": name, **SMOOTHED} for name in ("robust", "exo_pair", "udpo")]
CASES += [
    {"loss_type": "discopop", "discopop_tau": 0.7},
    {"loss_type": ["sigmoid", "robust"], **SMOOTHED},
    {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.5]},
    {"loss_type": ["ipo", "apo_down", "sft"], "ld_alpha": 0.3},
    {"ld_alpha": 0.0},
    {"f_divergence_type": "forward_kl"},
    {"f_divergence_type": "js_divergence", "loss_type": ["hinge", "ipo"]},
    {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.3, "loss_type": "sigmoid_norm"},
    {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 1.0},
]


def trl_trainer(model, folder, **keys):
    from datasets import Dataset

    quiet = {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    return trl.DPOTrainer(
        *(AutoModelForCausalLM.from_pretrained(model) for _ in range(2)),
        args=trl.DPOConfig(folder, logging_steps=1, gradient_checkpointing=False, **quiet, **keys),
        train_dataset=Dataset.from_list(TEXTS),
        processing_class=tiny_tokenizer(),
    )


@pytest.fixture(scope="module")
def in_trl(tiny, tmp_path_factory):
    """TRL's loss and gradient, with stand-ins for its models that give `LOGPROBS` and `REFERENCE`."""
    trainer = trl_trainer(tiny, tmp_path_factory.mktemp("trl"))
    defaults = trainer.args

    def giving(logprobs, sequences):
        rows = torch.nn.utils.rnn.pad_sequence(
            [logprobs.split(LENGTHS)[i] for i in sequences], batch_first=True
        )
        given = SimpleNamespace(log_probs=rows, entropy=rows, mean_logits=rows, is_top1=rows > 0)
        return lambda **_: given

    def loss_of(logprobs, sequences):
        mask = giving(torch.ones(len(logprobs), dtype=int), sequences)().log_probs
        mask = torch.nn.functional.pad(mask, (1, 0))
        trainer.ref_model = giving(torch.tensor(REFERENCE), sequences)
        inputs = {"input_ids": mask, "attention_mask": mask, "completion_mask": mask}
        return trainer._compute_loss(giving(logprobs, sequences), inputs, False)

    def compute(keys):
        trainer.args = args = copy.copy(defaults)  # A new config would reset the trainer's accelerator.
        vars(args).update(keys)
        args.loss_type = np.atleast_1d(args.loss_type).tolist()
        trainer.loss_types, trainer.loss_weights = (
            args.loss_type,
            args.loss_weights or [1] * len(args.loss_type),
        )
        for key in ("beta", "label_smoothing", "ld_alpha", "f_divergence_type", "f_alpha_divergence_coef"):
            setattr(trainer, key, getattr(args, key))
        # TRL's `sft` term depends on how pairs are batched. Ours is its value for batches of one.
        batches = [[0, 1], [2, 3], [4, 5], [6, 7]] if "sft" in args.loss_type else [[0, 2, 4, 6, 1, 3, 5, 7]]
        logprobs = torch.tensor(LOGPROBS, requires_grad=True)
        loss = sum(loss_of(logprobs, sequences) for sequences in batches) / len(batches)
        return loss.item(), torch.autograd.grad(loss, logprobs)[0].numpy()

    return compute


def ours(config, backend, logprobs=LOGPROBS):
    """The mean loss and its gradient, on a batch with padding."""
    count, sequences = len(logprobs), np.arange(len(LENGTHS))
    tokens, weights = np.arange(count), np.ones(count, np.float32)
    values = {"reference_logprobs": REFERENCE}
    batch = Batch(
        *("group", tokens, tokens, tokens, None),
        *(tokens, tokens, np.repeat(sequences, LENGTHS), weights, values),
        *(sequences, sequences, weights[: len(LENGTHS) // 2], {}),
    ).padded(targets=count + 5, sequences=len(LENGTHS) + 2)
    objective = Objective(loss=DPOTrainer(config).loss)

    def mean(logprobs, xp):
        arrays = batch.map(xp.asarray)
        return objective.totals(arrays, {"logprobs": logprobs[arrays.target_tokens]}, xp)["loss"] / 4

    if backend == "jax":
        import jax

        loss, gradient = jax.value_and_grad(mean)(jax.numpy.asarray(logprobs), jax.numpy)
        return loss.item(), np.asarray(gradient)
    import array_api_compat.torch

    loss = mean(leaf := torch.tensor(logprobs, requires_grad=True), array_api_compat.torch)
    return loss.item(), torch.autograd.grad(loss, leaf)[0].numpy()


@pytest.mark.parametrize("keys", CASES, ids=lambda keys: "-".join(map(str, keys.values())))
def test_the_loss_and_its_gradient_are_trl_s(keys, backend, in_trl):
    keys = {"beta": 0.7, **keys}
    (loss, gradient), (expected, its_gradient) = ours(DPOConfig(**keys), backend), in_trl(keys)
    assert loss == pytest.approx(expected, rel=1e-4)
    assert np.abs(gradient - its_gradient).max() < 1e-4 * np.abs(its_gradient).max()


@pytest.mark.parametrize("name", LOSSES)
def test_a_pair_far_from_the_reference_stays_finite(name):
    config = DPOConfig(loss_type=name, beta=1, label_smoothing=0.1 if name == "exo_pair" else 0)
    loss, gradient = ours(config, "torch", LOGPROBS * 200)
    assert np.isfinite(loss) and np.isfinite(gradient).all()


MIX = {"loss_type": ["sigmoid", "nca_pair", "sft"], "loss_weights": [0.8, 0.2, 0.5], "ld_alpha": 0.5}
MIX |= {"learning_rate": 1e-3, "max_steps": 3, "per_device_train_batch_size": 1}
MIX |= {"gradient_accumulation_steps": 4}


@pytest.fixture(scope="module")
def trl_s_steps(tiny, tmp_path_factory):
    trainer = trl_trainer(tiny, tmp_path_factory.mktemp("trl"), **MIX)
    trainer.train()
    return trainer.state.log_history[:3]


@pytest.mark.parametrize(
    ("backend", "layout"), [("torch", {}), ("torch", {"micro_batch_tokens": 1}), ("jax", {})]
)
def test_a_mix_trains_as_in_trl(backend, layout, train, trl_s_steps):
    steps = train(trainer="dpo", backend=backend, dataset=TEXTS, **MIX, **layout)
    for key in ("loss", "grad_norm"):
        assert [step[key] for step in steps] == pytest.approx([step[key] for step in trl_s_steps], rel=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"loss_type": ["sigmoid", "aot"]}, "`loss_type: aot` sorts.*micro-batches"),
        ({"loss_type": "aot_unpaired"}, "`loss_type: aot_unpaired` sorts"),
        ({"loss_type": ["sigmoid", "sft"], "loss_weights": [1]}, "a weight for each loss"),
        ({"loss_type": []}, "is empty"),
        ({"loss_type": "exo_pair"}, "log of `label_smoothing`"),
        ({"loss_type": ["hinge", "sft"], **SMOOTHED}, "no `label_smoothing`"),
        ({"loss_type": "apo_zero", "f_divergence_type": "forward_kl"}, "only the reverse KL"),
        ({"ld_alpha": 1.5}, "at most 1"),
        ({"rpo_alpha": 1.0}, r"loss_type: \[sigmoid, sft\]"),
        ({"use_weighting": True}, "isn't supported"),
    ],
)
def test_what_can_t_be_trained_is_refused_by_name(keys, message):
    with pytest.raises(UserError, match=message):
        DPOConfig(**keys)


def test_the_later_keys_yield_to_a_subclass_s_own():
    @options
    class Theirs(DPOConfig):
        ld_alpha: float = option(default=7.0, help="Something else.")
        loss_weights: str = option(default="uniform", help="Something else.")

    assert ours(Theirs(), "torch")[0] == ours(DPOConfig(), "torch")[0]
