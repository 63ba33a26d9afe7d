"""What the torch backend plans to hold on a GPU."""

import pytest
import transformers

import crosstune
from crosstune.backend import Cluster, EngineOptions, ModelSpec, plan_budget
from crosstune_torch.network import size_up
from tests import reference

GIB = 2**30
H100 = Cluster(description="H100", device_memory=79 * GIB)
QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "head_dim": 128}
QWEN3_4B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}


def test_a_full_fine_tune_has_room_for_its_bf16_copies_and_the_heads_gradient():
    config = transformers.Qwen3Config(**QWEN3_4B)
    footprint, _ = size_up(ModelSpec(config=config), EngineOptions(precision="bf16"), H100, None)
    budget, weights = footprint.budget, footprint.parameters
    held = (16 + 2) * weights + 4 * config.vocab_size * config.hidden_size
    assert budget.state_bytes == held
    for tokens in (budget.checkpoint_above, budget.micro_batch_tokens):
        assert held + budget.activation_bytes(tokens) < H100.device_memory - 4 * GIB


def test_a_mixture_of_experts_in_four_bits_is_planned_as_it_is_held(tmp_path):
    pytest.importorskip("bitsandbytes")
    folder = reference.save_family(tmp_path, "mixtral", hidden_size=64, intermediate_size=128)
    settings = {"precision": "bf16", "load_in_4bit": True}
    learner = crosstune.load(model=str(folder), backend="torch", lora_r=1, **settings)
    held = sum(each.nbytes * (4 if each.requires_grad else 1) for each in learner.model.parameters())
    planned, _ = size_up(learner.plan.spec, learner.config, learner.cluster, None)
    for budget in (planned.budget, learner.engine.budget):
        assert budget.state_bytes == pytest.approx(held, rel=0.02)


def test_the_layers_that_are_not_recomputed_fit_and_one_more_would_not():
    def budget_with(checkpointing):
        sizes = {"state_bytes": 10 * GIB, "device_memory": H100.device_memory, "micro_batch_tokens": "auto"}
        config = transformers.Qwen3Config(**QWEN3_4B)
        return plan_budget(config, **sizes, precision="bf16", gradient_checkpointing=checkpointing)

    budget = budget_with("auto")
    limit = budget.checkpoint_above
    for tokens in (limit + 1, 2 * limit, 5 * limit):
        kept = (1 - budget.recomputed_share(tokens)) * budget.token_bytes + budget.checkpointed_token_bytes
        assert tokens * kept == pytest.approx(0.6 * 69 * GIB, rel=1e-3)
    assert [budget.recomputed_share(tokens) for tokens in (limit, 100 * limit)] == [0, 1]
    assert [budget_with(each).recomputed_share(2 * limit) for each in (False, True)] == [0, 1]
