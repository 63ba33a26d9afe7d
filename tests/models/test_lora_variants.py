"""DoRA, rank and alpha patterns and the gaussian start, against PEFT."""

import json
import math

import numpy as np
import peft
import pytest
import torch

import crosstune
from crosstune.backend import write_weights
from crosstune.testing import tiny_model, tiny_tokenizer
from tests import reference, runs
from tools.sweep import trial
from tools.sweep.tiny import save_tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS = runs.token_rows(4, longest=20)
IDS = ROWS[0]["input_ids"]
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
THREE = ["v_proj", "up_proj", "down_proj"]
# The first match wins, and sorted order would let the other one win.
RANKS, ALPHAS = {"v_proj": 6, r"layers\.1\..*": 2}, {"up_proj": 3.5, r"1\.mlp\..*": 20}
KEYS = {"lora_r": 4, "use_dora": True, "lora_rank_pattern": RANKS, "lora_alpha_pattern": ALPHAS}
CASES = {
    "dora with patterns": (
        "qwen2",
        {"target_modules": THREE, "use_dora": True, "rank_pattern": RANKS, "alpha_pattern": ALPHAS},
    ),
    "transposed dora on one layer and a tied head": (
        "gpt2",
        {"target_modules": r"lm_head|.*\.1\..*c_(proj|fc)", "use_dora": True, "use_rslora": True},
    ),
    "patterns on experts": (
        "qwen3_moe",
        {
            "target_modules": SEVEN,
            "rank_pattern": {r"1\..*gate_up_proj": 3},
            "alpha_pattern": {"down_proj": 5},
        },
    ),
}
DENSE = list(CASES)[:2]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    dense = {family: reference.save_family(folder / family, family) for family in ("qwen2", "gpt2")}
    return dense | {"qwen3_moe": save_tiny(folder / "moe", "qwen3_moe", num_hidden_layers=2)}


def load(model, backend="torch", **keys):
    shape = {"collator": {"name": "default", "smallest": 128}} if backend == "jax" else {}
    return crosstune.load(model=str(model), backend=backend, precision="fp32", **shape, **keys)


def made_by_peft(base, folder, **fields):
    """Every tensor is far from where it started."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=8, **json.loads(json.dumps(fields)))  # PEFT edits the patterns.
    model = peft.get_peft_model(trial.load_published(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=False)
    tiny_tokenizer().save_pretrained(folder)
    return model.eval()


def in_peft(base, folder, **settings):
    return peft.PeftModel.from_pretrained(trial.load_published(base), folder, **settings).eval()


def assert_same_step(learner, model):
    """The loss and each tensor's gradient, which Adam's first moment holds a tenth of."""
    (loss := reference.mean_loss(model, ROWS)).backward()
    assert learner.step(ROWS, learning_rate=0.0).loss == pytest.approx(loss.item(), rel=1e-5)
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    expected = peft.get_peft_model_state_dict(model, gradients, save_embedding_layers=False)
    state = dict(learner.engine.optimizer_state())
    assert {name.rpartition(".")[0] for name in state} == expected.keys()
    for name, gradient in expected.items():
        runs.assert_close(10 * state[f"{name}.exp_avg"], gradient)


@pytest.mark.parametrize("case", DENSE)
def test_an_adapter_from_peft_has_its_loss_and_gradients_and_goes_back(backend, case, bases, tmp_path):
    family, fields = CASES[case]
    model = made_by_peft(bases[family], tmp_path / "adapter", **fields)
    learner = load(tmp_path / "adapter", backend, max_grad_norm=0, disable_dropout=True)
    assert_same_step(learner, model)
    learner.save(tmp_path / "out")
    again = in_peft(bases[family], tmp_path / "out")
    runs.assert_close(reference.logits(again, IDS), reference.logits(model, IDS))
    if case == "dora with patterns":
        (reply,), ids = learner.sample([IDS], temperature=0, max_new_tokens=4)[0], list(IDS)
        for token, logprob in zip(reply.token_ids, reply.logprobs, strict=True):
            expected = torch.tensor(reference.logits(model, ids)[-1]).log_softmax(0).numpy()
            assert (token, logprob) == (expected.argmax(), pytest.approx(expected.max(), abs=1e-4))
            ids.append(token)


def test_patterns_on_experts_give_the_gradients_of_peft(bases, tmp_path):
    family, fields = CASES["patterns on experts"]
    model = made_by_peft(bases[family], tmp_path, **fields)
    assert_same_step(load(tmp_path, max_grad_norm=0), model)


@pytest.mark.parametrize("case", CASES)
def test_export_merges_to_the_logits_of_peft(case, bases, tmp_path, cli):
    family, fields = CASES[case]
    model = made_by_peft(bases[family], tmp_path / "adapter", **fields)
    status, _, err = cli("export", tmp_path / "adapter", "--output-dir", tmp_path / "merged")
    assert status == 0, err
    merged = trial.load_published(tmp_path / "merged")
    runs.assert_close(reference.logits(merged, IDS), reference.logits(model, IDS))


@pytest.mark.parametrize("case", CASES)
def test_a_new_adapter_is_the_one_that_peft_makes_on_both_backends(case, bases, tmp_path):
    family, fields = CASES[case]
    theirs = made_by_peft(bases[family], tmp_path / "theirs", **fields)
    keys = {key if key.startswith("use_") else f"lora_{key}": value for key, value in fields.items()}
    for backend in ("torch", "jax"):
        learner = load(bases[family], backend, lora_r=4, init_lora_weights="gaussian", **keys)
        learner.save(tmp_path / backend)
    runs.assert_same_bits(tmp_path / "torch", tmp_path / "jax")
    ours = in_peft(bases[family], tmp_path / "jax")

    def forms(model):
        return {name: (m.r, m.scaling) for name, m in model.named_modules() if hasattr(m, "lora_A")}

    assert forms(ours) == forms(theirs)
    runs.assert_close(*(reference.logits(m, IDS) for m in (ours, trial.load_published(bases[family]))))
    for name, (rank, _) in forms(ours).items():
        a = ours.get_submodule(name).lora_A["default"].weight
        assert a.std().item() * rank["default"] == pytest.approx(1, abs=4 / math.sqrt(2 * a.numel()))


def test_dpo_starts_at_its_reference_and_resumes_on_the_other_backend(bases, tmp_path):
    pairs = [{"prompt": f"{i} + {i} =", "chosen": f" {2 * i}", "rejected": " no"} for i in range(8)]
    keys = {"trainer": "dpo", "dataset": pairs, "lora_target_modules": ["v_proj", "up_proj"], "lora_r": 4}
    keys |= {"use_dora": True, "lora_rank_pattern": {"v_proj": 6}, "weight_decay": 0.1}
    whole = runs.train(bases["qwen2"], tmp_path / "whole", **keys)
    assert whole[0]["loss"] == pytest.approx(math.log(2), rel=1e-5) and whole[-1]["loss"] < 0.68
    runs.train(bases["qwen2"], tmp_path / "parts", callbacks=[runs.StopAt(2)], **keys)
    runs.assert_same_steps(runs.train(bases["qwen2"], tmp_path / "parts", "jax", resume=True, **keys), whole)


def test_a_resume_keeps_the_doubled_alpha_of_experts_whose_rank_is_a_patterns(bases, tmp_path):
    keys = {"dataset": ROWS, "lora_r": 2, "lora_rank_pattern": {"gate_up_proj": 3}, "max_steps": 2}
    whole = runs.train(bases["qwen3_moe"], tmp_path / "whole", **keys)
    runs.train(bases["qwen3_moe"], tmp_path / "parts", callbacks=[runs.StopAt(1)], **keys)
    runs.assert_same_steps(
        runs.train(bases["qwen3_moe"], tmp_path / "parts", resume=True, **keys), whole, 1e-6
    )


def test_dropout_is_that_of_peft(backend, bases, tmp_path, monkeypatch):
    """Both drop the same inputs: every other one."""

    def dropped(x):
        return x * x.new_tensor(mask(x)) if isinstance(x, torch.Tensor) else x * mask(x)

    def mask(x):
        return 2.0 * (np.arange(x.shape[-1], dtype=np.float32) % 2)

    fields = {"target_modules": ["q_proj", "down_proj"], "use_dora": True, "lora_dropout": 0.5}
    model = made_by_peft(bases["qwen2"], tmp_path, **fields).train()
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, x: dropped(x) if self.training else x)
    if backend == "jax":
        where = "crosstune_jax.mode.Mode.dropout"
        monkeypatch.setattr(where, lambda self, x, rate: dropped(x) if rate and self.training else x)
    assert_same_step(load(tmp_path, backend, max_grad_norm=0), model)


def test_dora_on_a_4_bit_base_starts_as_that_base_and_learns(tiny):
    pytest.importorskip("bitsandbytes")
    plain, dora = (load(tiny, lora_r=2, load_in_4bit=True, use_dora=each) for each in (False, True))
    before = {name: tensor.copy() for name, tensor in dora.engine.weights() if "magnitude" in name}
    assert dora.step(ROWS).loss == pytest.approx(plain.step(ROWS).loss, rel=1e-5)
    after = dict(dora.engine.weights())
    assert len(before) == 14 and all((after[name] != before[name]).all() for name in before)


def test_a_peft_config_is_the_same_as_the_keys(tiny, tmp_path):
    fields = {"use_dora": True, "init_lora_weights": "gaussian"}
    config = peft.LoraConfig(
        r=4, lora_alpha=8, target_modules=SEVEN, rank_pattern=RANKS, alpha_pattern=ALPHAS, **fields
    )
    arguments = crosstune.SFTConfig(**runs.settings(tiny, tmp_path / "object", max_steps=2))
    crosstune.SFTTrainer(arguments, peft_config=config).train()
    runs.train(tiny, tmp_path / "keys", max_steps=2, **KEYS | fields)
    runs.assert_same_bits(tmp_path / "object", tmp_path / "keys")
    load(tmp_path / "keys", **KEYS | fields)  # The same keys continue it.


def test_a_peft_config_leaves_a_plugins_own_key_alone():
    @crosstune.options
    class Config(crosstune.SFTConfig):
        use_dora: str = crosstune.option(default="theirs", help="The plugin's own.")

    class Theirs(crosstune.SFTTrainer):
        config_class = Config

    assert Theirs(peft_config=peft.LoraConfig(target_modules=SEVEN)).config.use_dora == "theirs"
    with pytest.raises(crosstune.UserError, match="needs `use_dora`"):
        Theirs(peft_config=peft.LoraConfig(target_modules=SEVEN, use_dora=True))


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("qwen3_moe", {"use_dora": True}, r"DoRA is for linear layers.*lora_exclude_modules: \[experts\]"),
        ("qwen2", {"lora_rank_pattern": {"proj": 2}}, "'proj', which matches the end of no.*q_proj"),
        ("qwen2", {"lora_alpha_pattern": {"lm_head": 2}}, "`lora_alpha_pattern` has 'lm_head'"),
        ("qwen2", {"lora_rank_pattern": {"*.q_proj": 2}}, "no regular expression"),
        ("qwen2", {"lora_rank_pattern": {"q_proj": 0}}, "above 0"),
        ("qwen2", {"lora_rank_pattern": {"q_proj": 1.5}}, "whole number"),
        ("qwen2", {"init_lora_weights": "pissa"}, "default, gaussian"),
        ("qwen2", {"lora_r": None, "use_dora": True}, "LoRA is off"),
    ],
)
def test_what_cannot_work_is_an_error(family, keys, message, bases):
    with pytest.raises(crosstune.UserError, match=message):
        load(bases[family], **{"lora_r": 2} | keys)


def test_a_row_of_zeros_is_an_error_for_dora(backend, tmp_path):
    tensors = runs.weights(base := tiny_model(tmp_path))
    tensors["model.layers.1.mlp.up_proj.weight"][3] = 0
    write_weights(base, tensors.items())
    with pytest.raises(crosstune.UserError, match=r"layers\.1\.mlp\.up_proj has a row of zeros"):
        load(base, backend, lora_r=2, use_dora=True)


@pytest.mark.parametrize(
    ("saved", "claimed"),
    [
        ({"use_dora": True}, {"use_dora": False}),
        ({}, {"use_dora": True}),
        ({"rank_pattern": {"q_proj": 2}}, {"rank_pattern": {}}),
    ],
)
def test_an_adapter_whose_config_belies_its_tensors_is_refused(saved, claimed, bases, tmp_path, cli):
    made_by_peft(bases["qwen2"], folder := tmp_path / "adapter", target_modules=["q_proj"], **saved)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | claimed))
    with pytest.raises(crosstune.UserError, match="The adapter has"):
        load(folder)
    status, _, err = cli("export", folder, "--output-dir", tmp_path / "merged")
    assert status and "q_proj" in err and "Traceback" not in err
