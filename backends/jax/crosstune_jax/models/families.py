"""The families, which are entries of the category `model`: a transformers config -> `Architecture`."""

from typing import Any

from attrs import evolve

from crosstune_jax.models.architecture import Architecture, Dropouts, LayerKind, refuse, refuse_if_set
from crosstune_jax.models.rope import SCALINGS, Rope

QKV = {"q": "self_attn.q_proj", "k": "self_attn.k_proj", "v": "self_attn.v_proj"}
GATE_AND_UP = {"gate": "mlp.gate_proj", "up": "mlp.up_proj"}
HEAD_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
LLAMA_REST = {
    "attention_norm": "input_layernorm",
    "attention_out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "down": "mlp.down_proj",
}
LLAMA_LAYER = QKV | GATE_AND_UP | LLAMA_REST
GEMMA_LAYER = LLAMA_LAYER | {
    "attention_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
ATTENTION, MLP = (*QKV, "attention_out"), (*GATE_AND_UP, "down")


def llama(config: Any) -> Architecture:
    return _decoder(config, biased=ATTENTION * config.attention_bias + MLP * config.mlp_bias)


def mistral(config: Any) -> Architecture:
    return _decoder(config, windows=[config.sliding_window] * config.num_hidden_layers)


def qwen2(config: Any) -> Architecture:
    return _decoder(config, windows=_windows(config), biased=tuple(QKV))


def qwen3(config: Any) -> Architecture:
    biased = ATTENTION * config.attention_bias
    return _decoder(config, windows=_windows(config), biased=biased, layer_parts=LLAMA_LAYER | HEAD_NORMS)


def smollm3(config: Any) -> Architecture:
    rope = _rope(config, config.rope_parameters)
    kinds = zip(_windows(config), config.no_rope_layers, strict=False)
    return evolve(
        llama(config), kinds=tuple(LayerKind(window=w, rope=rope if turns else None) for w, turns in kinds)
    )


def phi3(config: Any) -> Architecture:
    return _decoder(
        config,
        windows=[config.sliding_window] * config.num_hidden_layers,
        layer_parts=LLAMA_REST | {"qkv": "self_attn.qkv_proj", "gate_up": "mlp.gate_up_proj"},
        # transformers never applies this family's `embd_pdrop`.
        dropouts=Dropouts(
            attention=config.attention_dropout, attention_out=config.resid_pdrop, mlp_out=config.resid_pdrop
        ),
    )


def gemma2(config: Any) -> Architecture:
    return _decoder(
        config,
        windows=_windows(config),
        layer_parts=GEMMA_LAYER,
        biased=ATTENTION * config.attention_bias,
        activation=config.hidden_activation,
        norm="rms_plus_one",
        scales=(config.query_pre_attn_scalar**-0.5,) * config.num_hidden_layers,
        embedding_scale=config.hidden_size**0.5,
        attention_cap=config.attn_logit_softcapping,
        logit_cap=config.final_logit_softcapping,
    )


def gemma3_text(config: Any) -> Architecture:
    # transformers never applies this family's `attn_logit_softcapping`.
    return evolve(gemma2(config), layer_parts=GEMMA_LAYER | HEAD_NORMS, attention_cap=None)


def gpt2(config: Any) -> Architecture:
    size, layers = config.n_embd // config.n_head, range(config.n_layer)
    scale = size**-0.5 if config.scale_attn_weights else 1.0
    return Architecture(
        config=config,
        prefix="transformer",
        parts={
            "embed_tokens": "transformer.wte",
            "embed_positions": "transformer.wpe",
            "norm": "transformer.ln_f",
            "lm_head": "lm_head",
            "classifier": "score",
        },
        layer_prefix="transformer.h",
        layer_parts={
            "attention_norm": "ln_1",
            "qkv": "attn.c_attn",
            "attention_out": "attn.c_proj",
            "mlp_norm": "ln_2",
            "up": "mlp.c_fc",
            "down": "mlp.c_proj",
        },
        biased=("qkv", "attention_out", "up", "down"),
        transposed=True,
        inner=config.n_inner or 4 * config.n_embd,
        kv_heads=config.n_head,
        head_size=size,
        kinds=(LayerKind(),) * len(layers),
        scales=tuple(scale / (i + 1 if config.scale_attn_by_inverse_layer_idx else 1) for i in layers),
        activation=config.activation_function,
        norm="layer",
        epsilon=config.layer_norm_epsilon,
        types_are_tokens=True,
        dropouts=Dropouts(
            embedding=config.embd_pdrop,
            attention=config.attn_pdrop,
            attention_out=config.resid_pdrop,
            mlp_out=config.resid_pdrop,
        ),
    )


def bert(config: Any) -> Architecture:
    return _bert(config, "bert", {"pooler": "bert.pooler.dense", "classifier": "classifier"})


def roberta(config: Any) -> Architecture:
    base = _bert(config, "roberta", {"pooler": "classifier.dense", "classifier": "classifier.out_proj"})
    dropouts = evolve(base.dropouts, before_pooler=base.dropouts.before_classifier)
    return evolve(base, dropouts=dropouts, positions_skip_padding=True)


def distilbert(config: Any) -> Architecture:
    refuse_if_set(config, "sinusoidal_pos_embds")
    return _encoder(
        config,
        "distilbert",
        {"pooler": "pre_classifier", "classifier": "classifier"},
        layer_prefix="distilbert.transformer.layer",
        layer_parts={
            **{part: f"attention.{part}_lin" for part in QKV},
            "attention_out": "attention.out_lin",
            "attention_sum_norm": "sa_layer_norm",
            "up": "ffn.lin1",
            "down": "ffn.lin2",
            "mlp_sum_norm": "output_layer_norm",
        },
        inner=config.hidden_dim,
        activation=config.activation,
        epsilon=1e-12,
        pooler_activation="relu",
        dropouts=Dropouts(
            embedding=config.dropout,
            attention=config.attention_dropout,
            mlp_out=config.dropout,
            before_classifier=config.seq_classif_dropout,
        ),
    )


def _decoder(config: Any, windows: list[int | None] | None = None, **differences: Any) -> Architecture:
    """Llama, with these differences."""
    depth, settings = config.num_hidden_layers, config.rope_parameters
    each = [settings] * depth if "rope_type" in settings else [settings[t] for t in config.layer_types]
    kinds = zip(windows or [None] * depth, each, strict=False)
    usual = Architecture(
        config=config,
        prefix="model",
        parts={
            "embed_tokens": "model.embed_tokens",
            "norm": "model.norm",
            "lm_head": "lm_head",
            "classifier": "score",
        },
        layer_prefix="model.layers",
        layer_parts=LLAMA_LAYER,
        inner=config.intermediate_size,
        kv_heads=config.num_key_value_heads,
        head_size=_head_size(config),
        kinds=tuple(LayerKind(window=window, rope=_rope(config, rope)) for window, rope in kinds)[:depth],
        scales=(_head_size(config) ** -0.5,) * depth,
        activation=getattr(config, "hidden_act", ""),
        norm="rms",
        epsilon=config.rms_norm_eps,
        padding_id=config.pad_token_id,
        dropouts=Dropouts(attention=config.attention_dropout or 0.0),
    )
    return evolve(usual, **differences)


def _bert(config: Any, prefix: str, head: dict[str, str]) -> Architecture:
    if (positions := getattr(config, "position_embedding_type", None)) not in (None, "absolute"):
        refuse(f"the config's `position_embedding_type: {positions}`")
    hidden, last = config.hidden_dropout_prob, config.classifier_dropout
    return _encoder(
        config,
        prefix,
        head | {"embed_types": f"{prefix}.embeddings.token_type_embeddings"},
        layer_prefix=f"{prefix}.encoder.layer",
        layer_parts={
            "q": "attention.self.query",
            "k": "attention.self.key",
            "v": "attention.self.value",
            "attention_out": "attention.output.dense",
            "attention_sum_norm": "attention.output.LayerNorm",
            "up": "intermediate.dense",
            "down": "output.dense",
            "mlp_sum_norm": "output.LayerNorm",
        },
        inner=config.intermediate_size,
        activation=config.hidden_act,
        epsilon=config.layer_norm_eps,
        dropouts=Dropouts(
            embedding=hidden,
            attention=config.attention_probs_dropout_prob,
            attention_out=hidden,
            mlp_out=hidden,
            before_classifier=hidden if last is None else last,
        ),
    )


def _encoder(config: Any, prefix: str, parts: dict[str, str], **rest: Any) -> Architecture:
    refuse_if_set(config, "is_decoder")
    embeddings = {
        "embed_tokens": f"{prefix}.embeddings.word_embeddings",
        "embed_positions": f"{prefix}.embeddings.position_embeddings",
        "embed_norm": f"{prefix}.embeddings.LayerNorm",
    }
    return Architecture(
        config=config,
        prefix=prefix,
        parts=embeddings | parts,
        biased=(*ATTENTION, *MLP, "pooler", "classifier"),
        kv_heads=config.num_attention_heads,
        head_size=_head_size(config),
        kinds=(LayerKind(),) * config.num_hidden_layers,
        scales=(_head_size(config) ** -0.5,) * config.num_hidden_layers,
        norm="layer",
        causal=False,
        padding_id=config.pad_token_id,
        **rest,
    )


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _windows(config: Any) -> list[int | None]:
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    for unknown in set(config.layer_types) - set(windows):
        refuse(f"the layer type {unknown!r}")
    return [windows[each] for each in config.layer_types[: config.num_hidden_layers]]


def _rope(config: Any, settings: dict[str, Any]) -> Rope:
    if (scaling := settings["rope_type"]) not in SCALINGS:
        refuse(f"the RoPE scaling {scaling!r}")
    share = settings.get("partial_rotary_factor", 1.0)
    if share != 1 and scaling != "proportional" and config.model_type != "phi3":
        refuse(f"`partial_rotary_factor: {share}` for {config.model_type}")
    return Rope(settings=settings, head_size=_head_size(config), longest=config.max_position_embeddings)
