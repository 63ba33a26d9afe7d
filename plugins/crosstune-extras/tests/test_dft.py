import pytest
import torch
from transformers import AutoModelForCausalLM

from crosstune.testing import tiny_tokenizer


def test_dft_is_its_formula(backend, train, tiny):
    ids = tiny_tokenizer()("the pale moon rises")["input_ids"]
    (step,) = train(trainer="dft", backend=backend, dataset=[{"input_ids": ids}], max_steps=1)
    model, labels = AutoModelForCausalLM.from_pretrained(tiny), torch.tensor([ids])
    nll = torch.nn.functional.cross_entropy(model(labels).logits[0, :-1], labels[0, 1:], reduction="none")
    loss = (torch.exp(-nll).detach() * nll).mean()
    loss.backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
