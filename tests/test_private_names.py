"""What crosstune relies on in its dependencies' private or undocumented names.

Most are read with a default, so that an upgrade which drops one would otherwise change a run in silence.
"""

import ast
import io
import json
import re
import sys
from pathlib import Path

import pytest

from crosstune.testing import tiny_tokenizer

ROOT = Path(__file__).parents[1]


def private_names(node):
    """Those that one node of a syntax tree imports, reads or asks `getattr` and `hasattr` for."""
    match node:
        case ast.ImportFrom(module, aliases):
            names = [*module.split("."), *(alias.name for alias in aliases)]
        case ast.Import(aliases):
            names = [part for alias in aliases for part in alias.name.split(".")]
        case ast.Attribute(owner, name) if ast.unparse(owner) not in ("self", "cls"):
            names = [name]
        case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(str(name)), *_]):
            names = [name]
        case _:
            names = []
    return [name for name in names if re.fullmatch(r"_[^_]\w*", name)]


def test_each_private_name_in_the_source_has_a_test_here():
    files = [*ROOT.glob("core/**/*.py"), *ROOT.glob("backends/**/*.py"), *ROOT.glob("plugins/*/src/**/*.py")]
    sources = [file.read_text("utf-8") for file in files]
    used = {name for text in sources for node in ast.walk(ast.parse(text)) for name in private_names(node)}
    ours = set(re.findall(r"(?:def |self\.)(_\w+)", "".join(sources)))
    named_tuple = {"_make", "_replace", "_asdict", "_fields"}
    tested = set(re.findall(r"\w+", Path(__file__).read_text("utf-8")))
    assert used and sorted(used - ours - named_tuple - tested) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"])
def test_json_detects_the_encoding_of_text_that_is_not_json(encoding):
    assert json.detect_encoding("model: a".encode(encoding)) == encoding


def test_fsspec_lists_its_decompressors():
    from fsspec.compression import compr

    assert {"gzip", "bz2", "xz"} <= compr.keys()


def test_a_live_display_says_which_stream_it_has_replaced(monkeypatch):
    from rich.console import Console
    from rich.live import Live

    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    with Live(console=Console(stderr=True, force_terminal=True), auto_refresh=False, redirect_stdout=False):
        assert sys.stderr.rich_proxied_file is stream


def test_transformers_compiles_a_template_in_its_sandbox_and_lets_us_replace_the_clock():
    from jinja2.exceptions import SecurityError
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template(
        "{% generation %}{{ x | tojson }}{% endgeneration %}{{ strftime_now() }}"
    )
    assert template.render(x="<é>", strftime_now=lambda: "then") == '"<é>"then'
    with pytest.raises(SecurityError):
        _compile_jinja_template("{{ messages.append(1) }}").render(messages=[])


def test_tokenizers_give_their_state_as_json():
    from tokenizers.processors import TemplateProcessing

    token = tiny_tokenizer().added_tokens_decoder[0].__getstate__()
    assert token.keys() == {"content", "single_word", "lstrip", "rstrip", "normalized", "special"}
    processor = TemplateProcessing(single="A $0", special_tokens=[("A", 1)])
    state = json.loads(processor.__getstate__())
    assert state["special_tokens"]["A"] == {"id": "A", "ids": [1], "tokens": ["A"]}
    state["special_tokens"]["A"]["ids"] = [2]
    processor.__setstate__(json.dumps(state).encode())
    assert json.loads(processor.__getstate__()) == state


def test_transformers_notes_where_a_config_came_from():
    from transformers import GenerationConfig, LlamaConfig

    config = LlamaConfig(name_or_path="some/folder")
    assert config.to_dict()["_name_or_path"] == "some/folder"
    assert GenerationConfig.from_model_config(config).to_dict()["_from_model_config"] is True


def test_peft_keeps_custom_modules_in_a_field_of_its_config():
    from peft import LoraConfig

    config = LoraConfig()
    config._register_custom_module({int: float})
    assert vars(config)["_custom_modules"] == {int: float}


def test_a_loaded_model_looks_up_its_attention_at_each_call(tiny, monkeypatch):
    import torch
    from transformers import AttentionInterface, AutoModelForCausalLM

    calls = []

    def attention(module, query, *_, **__):
        calls.append(module)
        return query.transpose(1, 2), None

    monkeypatch.setitem(AttentionInterface._global_mapping, "counting", attention)
    model = AutoModelForCausalLM.from_pretrained(tiny)
    model.config._attn_implementation = "counting"
    model(torch.tensor([[3, 4]]))
    assert len(calls) == model.config.num_hidden_layers


def test_transformers_undoes_its_usual_conversions_unless_it_has_noted_others():
    from transformers import AutoModelForCausalLM, MixtralConfig
    from transformers.core_model_loading import revert_weight_conversion

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = AutoModelForCausalLM.from_config(MixtralConfig(vocab_size=8, num_hidden_layers=1, **sizes))
    for noted, is_undone in (([], False), (None, True)):
        model._weight_conversions = noted
        names = revert_weight_conversion(model, model.state_dict())
        assert any("experts.0." in name for name in names) == is_undone


def test_transformers_gives_fused_tensors_their_stored_names(tmp_path):
    import torch  # noqa: F401
    from safetensors.numpy import load_file
    from transformers import AutoModelForCausalLM, MixtralConfig
    from transformers.core_model_loading import revert_weight_conversion

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=8, num_hidden_layers=1, num_local_experts=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model, stored = AutoModelForCausalLM.from_pretrained(tmp_path), load_file(tmp_path / "model.safetensors")
    assert (
        revert_weight_conversion(model, model.state_dict()).keys()
        == stored.keys()
        != model.state_dict().keys()
    )


@pytest.mark.parametrize(
    ("register", "held_in"),
    [
        ("register_forward_pre_hook", "_forward_pre_hooks"),
        ("register_forward_hook", "_forward_hooks"),
        ("register_full_backward_pre_hook", "_backward_pre_hooks"),
        ("register_full_backward_hook", "_backward_hooks"),
    ],
)
def test_a_torch_module_shows_whether_it_has_hooks(register, held_in):
    from torch import nn

    module = nn.Identity()
    assert not getattr(module, held_in)
    getattr(module, register)(print)
    assert getattr(module, held_in)


def test_a_torch_module_uses_a_plain_tensor_that_is_put_among_its_parameters():
    import torch

    layer = torch.nn.Linear(1, 1, bias=False)
    layer._parameters["weight"] = torch.tensor([[3.0]])
    assert layer(torch.tensor([2.0])).item() == 6


def test_torch_walks_the_tensors_in_nested_arguments():
    import torch
    from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

    nested = ((torch.ones(1), None), {"pair": [torch.zeros(1), 2]})
    leaves, structure = tree_flatten(nested)
    assert leaves == [nested[0][0], None, *nested[1]["pair"]]
    assert tree_unflatten(leaves, structure) == nested
    assert tree_map(torch.is_tensor, nested) == ((True, False), {"pair": [True, False]})


def test_torch_measures_and_scales_a_list_of_tensors():
    import torch

    tensors = [torch.tensor([3.0, 4.0]), torch.tensor([[1.0]])]
    torch._foreach_mul_(tensors, 2.0)
    assert [norm.item() for norm in torch._foreach_norm(tensors)] == [10, 2]


def test_a_fused_optimiser_divides_the_gradient_by_its_grad_scale():
    import torch

    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.AdamW([weight], betas=(0.0, 0.0), fused=True)
    assert optimizer._step_supports_amp_scaling
    weight.grad, optimizer.grad_scale = torch.tensor([8.0]), torch.tensor(4.0)
    optimizer.step()
    assert optimizer.state[weight]["exp_avg"].item() == 2


def test_the_compiler_has_the_settings_and_the_error_that_we_name():
    from torch._dynamo import config as dynamo
    from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
    from torch._functorch import config as autograd
    from torch.fx.experimental import _config as shapes

    assert dynamo.recompile_limit and dynamo.optimize_ddp and not dynamo.specialize_float
    assert shapes.use_duck_shape and not autograd.force_non_lazy_backward_lowering
    assert issubclass(BackendCompilerFailed, TorchDynamoException)


def test_onednn_multiplies_plain_tensors():
    import torch

    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch is built without oneDNN")
    x, weight, bias = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    found = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    torch.testing.assert_close(found, torch.nn.functional.linear(x, weight, bias))


def test_torch_has_a_flash_kernel_for_cpus_that_gives_its_log_sum_exps():
    import torch

    x, aten = torch.zeros(1, 1, 2, 4), torch.ops.aten
    output, log_sums = aten._scaled_dot_product_flash_attention_for_cpu(x, x, x, is_causal=True)
    assert log_sums.exp().flatten().tolist() == pytest.approx([1, 2])
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        x + 1, x, x, x, output, log_sums, 0.0, True
    )
    assert gradients[2][0, 0, :, 0].tolist() == pytest.approx([1.5, 0.5])


def test_splash_attention_keeps_its_flag_for_a_traced_mask_beside_the_arrays():
    import jax.numpy as jnp
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash

    kernel = splash.make_splash_mha(jnp.ones((1, 128, 128), bool), head_shards=1, q_seq_shards=1)
    assert kernel.fwd_mask_info.is_dynamic_mask
