"""A new head is one class in the core and one in each backend. This adds a value head from outside."""

import json

import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForTokenClassification

import crosstune
from crosstune import Registry, SFTTrainer
from crosstune.models import heads
from crosstune_jax import heads as jax_heads
from crosstune_jax.models.blocks import Linear
from crosstune_torch import heads as torch_heads
from tests import runs


class Values(heads.Head):
    noun, task, peft_task = "a value model", "TokenClassification", "TOKEN_CLS"
    auto_table = "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES"


class TorchValues(torch_heads.Head):
    def of_sequence(self, arguments):
        return self.body.model(**arguments).logits[0].float()


class JaxValues(jax_heads.Head):
    def layers(self, architecture):
        width, labels = architecture.width, architecture.config.num_labels
        return {"score": Linear("score", width, labels, bias=True, axes=(None, None))}

    def states(self, model, hidden, batch, mode):
        return model.score(jnp.take_along_axis(hidden, batch.target_tokens[..., None], axis=1), mode)

    def of_sequences(self, model, hidden, ids, mode):
        return model.score(hidden, mode)


class ValueTrainer(SFTTrainer):
    """The value of the state before each target should be 1."""

    head = "values"

    def configure(self, rows, model_config):
        model_config.num_labels, model_config.classifier_dropout = 1, 0.0
        return super().configure(rows, model_config)

    def loss(self, outputs, xp):
        return (outputs.logits[:, 0] - 1) ** 2


@pytest.fixture
def value_head(backend, monkeypatch):
    monkeypatch.setitem(heads.HEADS, "values", Values("values"))
    monkeypatch.setitem(torch_heads.HEADS, "values", TorchValues)
    monkeypatch.setitem(jax_heads.HEADS, "values", JaxValues())
    features = Registry.get_metadata("backend", backend)["features"]
    features.append("values")
    yield
    features.remove("values")


def plain_loss(model, rows):
    errors = []
    for row in rows:
        values = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1, 0]
        errors.append((values[np.array(row["labels"][1:]) != -100] - 1) ** 2)
    return torch.cat(errors).mean()


@pytest.mark.parametrize("lora_r", [None, 2])
def test_a_value_head_trains_and_is_saved_as_transformers_own(value_head, backend, lora_r, tiny, tmp_path):
    rows = runs.token_rows(8)
    changes = {"dataset": rows, "batch_size": 8, "max_steps": 2, "lora_r": lora_r, "save_steps": 1}
    ValueTrainer(ValueTrainer.config_class(**runs.settings(tiny, tmp_path, backend, **changes))).train()
    first, second = runs.steps(tmp_path)

    saved = tmp_path / "checkpoint-1"
    if lora_r:
        assert json.loads((saved / "adapter_config.json").read_text())["task_type"] == "TOKEN_CLS"
        base = AutoModelForTokenClassification.from_pretrained(tiny, num_labels=1)
        model = peft.PeftModel.from_pretrained(base, saved, is_trainable=True)
    else:
        model = AutoModelForTokenClassification.from_pretrained(saved)
        assert model.config.architectures == ["LlamaForTokenClassification"]
    loss = plain_loss(model.eval(), rows)
    gradients = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
    norm = torch.cat([each.flatten() for each in gradients]).norm()
    runs.assert_same_steps([second], [{"loss": loss.item(), "grad_norm": norm.item()}], 1e-5)
    assert second["loss"] < first["loss"]


def test_an_unknown_head_is_refused(tiny, tmp_path):
    with pytest.raises(crosstune.UserError, match="one of tokens, classes, tags, not 'values'"):
        ValueTrainer(ValueTrainer.config_class(**runs.settings(tiny, tmp_path))).train()
