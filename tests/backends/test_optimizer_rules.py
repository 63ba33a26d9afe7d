"""Muon, Adafactor, 8-bit AdamW and `lr_scales`, against torch's and transformers' own optimisers."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import optax
import pytest
import torch
import transformers

import crosstune
from crosstune import Registry, UserError
from crosstune.backend import EngineOptions, Rule, Trained
from crosstune.backend.rules import AdamW8bit, Muon
from crosstune.models.weights import Weights
from tests import reference, runs
from tests.distributed import cluster

RULES = ["muon", "adafactor", "adamw_8bit"]
TOLERANCES = {"muon": 1e-4, "adafactor": 1e-4, "adamw_8bit": 1e-3}
EXPERTS, RANK = 3, 2
MOE = reference.DECODER | {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
ROWS = runs.token_rows(4, longest=24)
RUN = {"dataset": ROWS, "batch_size": 4, "max_steps": 5, "save_steps": 2, "save_total_limit": None}
RUN |= {"learning_rate": 3e-3, "lr_scheduler_type": "constant", "weight_decay": 0.5}
# The last match wins, and jax has both layers in one stack.
FULL = RUN | {"lr_scales": {r"layers\.1\.": 0.5, "embed_tokens": 0.1, r"1\.self_attn\.v": 3}}
# On jax, the stack of q_proj's factors has an empty place.
LORA = RUN | {"lr_scales": {"lora_B": 4}, "lora_r": RANK, "lora_dropout": 0}
LORA |= {"lora_target_modules": ["1.self_attn.q_proj", "down_proj"]}
JOBS = {"full": FULL, "lora": LORA}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return reference.save_family(tmp_path_factory.mktemp("moe"), "qwen3_moe", **MOE)


@pytest.fixture(scope="module")
def trained(moe, tmp_path_factory):
    @cache
    def output(optim, backend, job="full"):
        folder = tmp_path_factory.mktemp(optim)
        runs.train(moe, folder, backend, optim=optim, **JOBS[job])
        return folder

    return output


def state(folder):
    return dict(Weights.in_folder(Path(folder), "optimizer"))


def matrices(name, tensor):
    """Views of each expert's matrices, or the tensor itself."""
    if "experts.lora_A" in name:
        return tensor.split(RANK)
    if "experts.lora_B" in name:
        return [tensor[:, expert::EXPERTS] for expert in range(EXPERTS)]
    if name.endswith("gate_up_proj"):
        return [half for expert in tensor for half in expert.chunk(2)]
    return list(tensor) if tensor.ndim == 3 else [tensor]


def reference_steps(model, optim, job):
    """Each matrix gets an optimiser of its own."""
    weights, optimizers = {n: p for n, p in model.named_parameters() if p.requires_grad}, {}
    for name, weight in weights.items():
        scale = [1, *(factor for text, factor in job["lr_scales"].items() if re.search(text, name))][-1]
        keys = {"lr": job["learning_rate"] * scale, "weight_decay": job["weight_decay"] * (weight.ndim > 1)}
        for index, matrix in enumerate(matrices(name, weight.data)):
            if optim == "adafactor":
                made = transformers.Adafactor([matrix], scale_parameter=False, relative_step=False, **keys)
            elif optim == "muon" and matrix.ndim == 2 and "layers" in name:
                made = torch.optim.Muon([matrix], adjust_lr_fn="match_rms_adamw", **keys)
            else:
                made = torch.optim.AdamW([matrix], **keys)
            optimizers[name, index] = matrix, made
    steps = []
    for _ in range(job["max_steps"]):
        model.zero_grad()
        (loss := reference.mean_loss(model, ROWS)).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        steps.append({"loss": loss.item(), "grad_norm": norm.item()})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # For Newton-Schulz in fp32.
            for (name, index), (matrix, optimizer) in optimizers.items():
                matrix.grad = matrices(name, weights[name].grad)[index]
                optimizer.step()
    return steps


@pytest.mark.parametrize("optim", RULES)
def test_each_equals_its_reference_on_both_backends(optim, trained, moe):
    expected = reference_steps(reference.load(moe), optim, FULL)
    on_torch, on_jax = (runs.steps(trained(optim, backend)) for backend in ("torch", "jax"))
    assert expected[-1]["loss"] < 0.9 * expected[0]["loss"]
    for found in (on_torch, on_jax):
        runs.assert_same_steps(found, expected, 1e-2 if optim == "adamw_8bit" else 1e-4)
    runs.assert_same_steps(on_jax, on_torch, TOLERANCES[optim])


def test_muon_takes_each_experts_lora_factors_apart(trained, moe, tmp_path):
    import peft

    runs.train(moe, tmp_path, **LORA | {"learning_rate": 0, "max_steps": 1})
    model = peft.PeftModel.from_pretrained(reference.load(moe), tmp_path, is_trainable=True)
    expected = reference_steps(model, "muon", LORA)
    for backend in ("torch", "jax"):
        runs.assert_same_steps(runs.steps(trained("muon", backend, "lora")), expected)


@pytest.mark.parametrize(("optim", "job"), [*((optim, "full") for optim in RULES), ("muon", "lora")])
def test_a_run_of_jaxs_resumes_on_torch(optim, job, trained, moe, tmp_path):
    other = trained(optim, "jax", job)
    found = runs.train(moe, tmp_path, optim=optim, resume=str(other / "checkpoint-2"), **JOBS[job])
    runs.assert_same_steps(found[-3:], runs.steps(other)[2:], TOLERANCES[optim])
    ours, theirs = (state(folder / "checkpoint-4") for folder in (tmp_path, other))
    assert {n: (t.shape, t.dtype) for n, t in ours.items()} == {
        n: (t.shape, t.dtype) for n, t in theirs.items()
    }
    assert {name.rpartition(".")[0] for name in ours} == runs.weights(other).keys()


def test_8_bits_resume_to_the_bit_and_in_pieces(trained, moe, tmp_path, monkeypatch):
    whole = trained("adamw_8bit", "torch")
    monkeypatch.setattr("crosstune_torch.optimizer_rules.CPU_PIECE", 256)
    runs.train(moe, tmp_path, optim="adamw_8bit", resume=str(whole / "checkpoint-2"), **FULL)
    runs.assert_same_bits(tmp_path, whole)


@pytest.mark.parametrize(
    ("backend", "processes", "layout"),
    [("torch", 2, {"sharding": "fsdp"}), ("jax", 1, {"devices": 4, "mesh": {"fsdp": 2, "tensor": 2}})],
)
def test_a_run_of_torchs_resumes_sharded_on_either_backend(
    backend, processes, layout, trained, moe, tmp_path
):
    """The experts don't divide evenly, and nor do the rows of their routers."""
    cases = [(optim, "full", layout) for optim in RULES]
    if backend == "torch":
        cases += [("muon", "lora", layout), ("muon", "full", {"sharding": "none"})]
    configs = [
        runs.settings(moe, tmp_path / str(index), backend, optim=optim, **JOBS[job], **keys)
        | {"resume": trained(optim, "torch", job) / "checkpoint-2"}
        for index, (optim, job, keys) in enumerate(cases)
    ]
    cluster.run_well(backend, processes, configs, tmp_path)
    for index, (optim, job, _) in enumerate(cases):
        sharded, alone = tmp_path / str(index), trained(optim, "torch", job)
        runs.assert_same_steps(runs.steps(sharded)[-3:], runs.steps(alone)[2:], TOLERANCES[optim])
        found = state(sharded / "checkpoint-4")
        for name, expected in state(alone / "checkpoint-4").items():
            runs.assert_close(found[name], expected, 2e-2 if optim == "adamw_8bit" else 1e-3)


@pytest.mark.parametrize(("backend", "job"), [("torch", {}), ("torch", {"lora_r": 8}), ("jax", {})])
def test_a_plan_counts_the_state_and_8_bits_hold_under_30_percent(backend, job, tiny):
    def sizes(optim):
        engine = crosstune.load(model=tiny, backend=backend, precision="fp32", optim=optim, **job).engine
        held = sum(tensor.nbytes for _, tensor in engine.optimizer_state())
        return held, engine.budget.state_bytes - held

    held, rest = zip(*map(sizes, ["adamw_8bit", "adafactor", "muon", "adamw"]), strict=True)
    assert len(set(rest)) == 1
    assert held[0] <= 0.3 * held[-1] and max(held[:-1]) < held[-1]


def test_8_bits_follow_adamw_for_long_as_gradients_grow_and_vanish():
    """A row's gradients span four orders of magnitude. Rounding to the nearest ends a quarter off."""
    rng, tensor = np.random.default_rng(0), Trained("weight", (8, 64))
    rules = [rule(tensor, EngineOptions()) for rule in (Rule, AdamW8bit)]
    states = [{slot: np.zeros(*form) for slot, form in rule.slots().items()} for rule in rules]
    sizes, moved = 10 ** rng.uniform(-6, -2, tensor.shape), np.zeros((2, *tensor.shape))
    for step in range(1, 2001):
        if step == 500:
            sizes *= np.resize([3, 1, 0.3, 0], 64)
        gradient = (sizes * rng.normal(0.3, 1, tensor.shape)).astype(np.float32)
        for index, rule in enumerate(rules):
            change, states[index] = rule.update(gradient, states[index], step, np)
            moved[index] += change
    assert np.linalg.norm(moved[1] - moved[0]) < 0.1 * np.linalg.norm(moved[0])


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("transformer.h.0.attn.c_attn.weight", (8, 24), True),
        ("model.layers.0.mlp.experts.gate_up_proj", (4, 8, 8), True),
        ("model.layers.0.mlp.experts.gate_up_proj_bias", (4, 8), False),
        ("model.layers.0.linear_attn.conv1d.weight", (8, 8, 4), False),
        ("model.layers.0.mlp.shared_expert_gate.weight", (1, 8), False),
        ("backbone.layers.0.mixer.A_log", (8, 8), False),
        ("transformer.wpe.weight", (8, 8), False),
        ("base_model.model.lm_head.lora_B.weight", (8, 8), False),
    ],
)
def test_muon_is_for_hidden_matrices(name, shape, expected):
    assert Muon(Trained(name, shape), EngineOptions()).applies() == expected


SGD = {
    "as given": ("torch", lambda groups, _: torch.optim.SGD(groups, lr=0.0)),
    "regrouped": ("torch", lambda groups, _: torch.optim.SGD([p for g in groups for p in g["params"]])),
    "optax": ("jax", lambda *_: optax.sgd(1.0)),
}


@pytest.mark.parametrize("kind", SGD)
def test_lr_scales_reach_a_plugins_optimiser_which_may_have_one_of_our_names(kind, moe, tmp_path):
    (backend, make), before = SGD[kind], runs.weights(moe)
    job = FULL | {"optim": "muon", "max_steps": 1, "learning_rate": 1.0, "weight_decay": 0}
    Registry.do_register("optimizer", make, "muon", backend=backend)
    try:
        scales = {r"layers\.1\.": 0.5, r"0\.mlp\.experts\.\d\.down": 0, "embed": 4}
        (step,) = runs.train(moe, tmp_path, backend, **job | {"lr_scales": scales})
    finally:
        Registry.unregister("optimizer", "muon", backend=backend)
    model, after = reference.load(moe), runs.weights(tmp_path)
    (reference.mean_loss(model, ROWS) / max(1, step["grad_norm"])).backward()
    expected = {"layers.0.self_attn.q_proj": 1, "layers.1.self_attn.q_proj": 0.5, "embed_tokens": 4}
    for module, scale in expected.items():
        name = f"model.{module}.weight"
        runs.assert_close(before[name] - after[name], scale * model.get_parameter(name).grad)
    still = {name for name in before if np.array_equal(before[name], after[name])}
    assert still == {f"model.layers.0.mlp.experts.{index}.down_proj.weight" for index in range(EXPERTS)}


def test_lr_scales_refuse_an_optimiser_that_steps_copies_of_the_weights(tiny, tmp_path):
    Registry.do_register("optimizer", lambda *_: torch.optim.SGD([torch.zeros(1)]), "copies", backend="torch")
    try:
        with pytest.raises(UserError, match=r"can't reach model\.embed_tokens"):
            runs.train(tiny, tmp_path, optim="copies", lr_scales={"embed": 2})
    finally:
        Registry.unregister("optimizer", "copies", backend="torch")


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"lora_B": 2}, "'lora_B', which is in the name of no trained tensor"),
        ({"up_proj": 2}, r"0\.gate_proj\.weight and .*0\.up_proj\.weight different factors"),
        ({"(": 2}, "no regular expression"),
        ({"embed": -1}, "at least 0"),
    ],
)
def test_lr_scales_that_cannot_be_are_refused(scales, message, moe, backend, tmp_path):
    with pytest.raises(UserError, match=message):
        runs.train(moe, tmp_path, backend, **FULL | {"lr_scales": scales})


def test_a_resume_notices_that_patterns_have_changed_places(moe, trained):
    reordered = FULL | {"lr_scales": dict(reversed(FULL["lr_scales"].items()))}
    folder = trained("adafactor", "torch")
    with pytest.raises(UserError, match="`lr_scales` was"):
        runs.train(moe, folder, optim="adafactor", resume_from_checkpoint=True, **reordered)
