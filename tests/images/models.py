"""Tiny image-and-text checkpoints with their processors, pictures, and plain transformers on one row."""

import json
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer

from crosstune.data.images.processor import processor_class
from crosstune.testing import tiny_tokenizer
from tests.jax_backend import cases

ON_BOTH = ["idefics3", "gemma3", "qwen3_5"]
ON_TORCH = ["qwen3_vl", "mistral3", "gemma4", "llava"]

VIT = {**cases.TOWER, "num_hidden_layers": 2, "patch_size": 4, "image_size": 16}
QWEN_VIT = {**cases.QWEN_TOWER, "depth": 2, "patch_size": 4, "num_position_embeddings": 25}
AXES = {"rope_type": "default", "rope_theta": 50.0, "mrope_interleaved": True}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN = {
    "processor": "Qwen3VLProcessor",
    "tokens": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    | {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
    "written": "<|vision_start|><|image_pad|><|vision_end|>",
    "pixels": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
    | {"size": {"shortest_edge": 64, "longest_edge": 1600}},
}
FAMILIES = {
    "idefics3": {
        "config": {"text_config": {**cases.DECODER, "model_type": "llama"}, "vision_config": VIT}
        | {"scale_factor": 2},
        "processor": "Idefics3Processor",
        "settings": {"image_seq_len": 4},
        "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
        | {"end_of_utterance_token": "<end_of_utterance>", "global_image_token": "<global-img>"},
        "written": "<image>",
        "pixels": {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
        | {"max_image_size": {"longest_edge": 16}},
    },
    "gemma3": {
        "config": {"text_config": cases.FAMILIES["gemma3_text"], "mm_tokens_per_image": 16}
        | {"vision_config": {**VIT, "image_size": 32, "vision_use_head": False}},
        "processor": "Gemma3Processor",
        "settings": {"image_seq_length": 16},
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>"}
        | {"eoi_token": "<end_of_image>"},
        "written": "<start_of_image>",
        "pixels": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
    },
    "qwen3_5": {
        **QWEN,
        "config": {
            "text_config": {**cases.DECODER, **cases.DELTA, **cases.layers(cases.LINEAR, cases.FULL)}
            | {"rope_parameters": {**AXES, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
            "vision_config": QWEN_VIT,
        },
    },
    "qwen3_vl": {
        **QWEN,
        "config": {
            "text_config": {**cases.DECODER, "head_dim": 8}
            | {"rope_parameters": {**AXES, "mrope_section": [2, 1, 1]}},
            "vision_config": {**QWEN_VIT, "deepstack_visual_indexes": [0]},
        },
    },
    "mistral3": {
        "config": {"text_config": {**cases.DECODER, "model_type": "mistral", "head_dim": 8}}
        | {"vision_config": {**VIT, "image_size": 64, "head_dim": 8}},
        "processor": "PixtralProcessor",
        "settings": {"patch_size": 4, "spatial_merge_size": 2},
        "tokens": {
            "image_token": "[IMG]",
            "image_break_token": "[IMG_BREAK]",
            "image_end_token": "[IMG_END]",
        },
        "written": "[IMG]",
        "pixels": {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 32}},
    },
    "gemma4": {
        "config": {
            "text_config": {**cases.GEMMA4, **cases.layers(cases.SLIDING, cases.FULL)}
            | {"use_bidirectional_attention": "vision", "rms_norm_eps": 0.1}
            | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 272},
            "vision_config": {**cases.TOWER, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2}
            | {"pooling_kernel_size": 2, "position_embedding_size": 64, "rms_norm_eps": 0.1},
        },
        "processor": "Gemma4Processor",
        "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
        "written": "<|image|>",
        "pixels": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2}
        | {"pooling_kernel_size": 2, "max_soft_tokens": 70},
    },
    "llava": {
        "config": {"text_config": {**cases.DECODER, "model_type": "llama"}, "image_seq_length": 16}
        | {"vision_config": {**VIT, "model_type": "clip_vision_model"}},
        "processor": "LlavaProcessor",
        "settings": {"patch_size": 4, "vision_feature_select_strategy": "default"}
        | {"num_additional_image_tokens": 1},
        "tokens": {"image_token": "<image>"},
        "written": "<image>\n",
        "pixels": {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16}}
        | {"crop_size": {"height": 16, "width": 16}},
    },
}
TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ WRITTEN if part.type == 'image' else part.text }}{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def save_model(folder, family):
    import torch
    from transformers import AutoModelForImageTextToText, PreTrainedTokenizerFast

    given, plain = FAMILIES[family], tiny_tokenizer()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        extra_special_tokens=given["tokens"],
        chat_template=TEMPLATE.replace("WRITTEN", json.dumps(given["written"])),
        **{role: getattr(plain, role) for role in ("bos_token", "eos_token", "pad_token")},
    )
    ids = {f"{role}_id": tokenizer.convert_tokens_to_ids(token) for role, token in given["tokens"].items()}
    fields = json.loads(json.dumps(given["config"])) | {"pad_token_id": 2}
    fields["text_config"] |= {"vocab_size": 272, "max_position_embeddings": 1024}
    config = AutoConfig.for_model(family, **fields)
    for name, token in ids.items():
        if hasattr(config, name):
            setattr(config, name, token)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # Wider than a real initialiser, so that a mistake anywhere moves the loss.
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    settings = {"processor_class": given["processor"], **given.get("settings", {})}
    Path(folder, "processor_config.json").write_text(json.dumps(settings))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(given["pixels"] | HALVES))
    return Path(folder)


@cache
def processor_of(folder, family):
    """transformers' own, but for its parts for video and sound, which need torchvision."""
    given = FAMILIES[family]
    kind = processor_class(given["processor"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    parts = dict.fromkeys(kind.get_attributes()) | {"tokenizer": tokenizer}
    parts["image_processor"] = AutoImageProcessor.from_pretrained(folder, backend="pil")
    return kind(**parts, **given.get("settings", {}))


def picture(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def chat(question, answer, *images):
    """As TRL has it. Each `@` in the question is an image."""
    parts = [
        part for text in question.split("@") for part in ({"type": "image"}, {"type": "text", "text": text})
    ]
    content = [part for part in parts[1:] if part.get("text") != ""]
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]
    return {"messages": messages, "images": list(images)}


def mixed_rows():
    """No, one and several images of several sizes. Some rows start alike, with the same image or another."""
    wide, other, tall, square = (
        picture(0, (40, 16)),
        picture(1, (40, 16)),
        picture(2, (16, 32)),
        picture(3, (24, 24)),
    )
    return [
        chat("@What is it?", "A cat.", wide),
        chat("@What colour?", "Red.", wide),
        chat("@What is it?", "A dog.", other),
        chat("No picture?", "None."),
        chat("Is @ like @?", "Not at all.", tall, square),
        chat("Twice: @@", "Yes.", wide, wide),
    ]


def inputs_of(processor, row, *, prompt=False):
    """The processor's own, with `labels` for the last reply."""

    def process(messages, prompt):
        text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
        images = [row["images"]] if row["images"] else None
        return processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")

    asked = process(row["messages"][:-1], True)
    if prompt:
        return asked
    inputs = process(row["messages"], False)
    inputs["labels"] = inputs["input_ids"].clone()
    inputs["labels"][0, : asked["input_ids"].shape[1]] = inputs["labels"][0, -1] = -100
    return inputs


def load(folder):
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(folder).eval()


def target_logprobs(model, processor, row):
    inputs = inputs_of(processor, row)
    labels = inputs.pop("labels")[0, 1:]
    logprobs = model(**inputs).logits[0, :-1].log_softmax(-1)
    return logprobs[labels != -100].gather(1, labels[labels != -100, None])[:, 0]


def loss_and_norm(model, processor, rows, trains=lambda name: True):
    import torch

    loss = -torch.cat([target_logprobs(model, processor, row) for row in rows]).mean()
    trained = [p for name, p in model.named_parameters() if p.requires_grad and trains(name)]
    gradients = [each for each in torch.autograd.grad(loss, trained, allow_unused=True) if each is not None]
    return loss.item(), torch.stack([each.square().sum() for each in gradients]).sum().sqrt().item()


def in_tower(name):
    return (
        any(part in name for part in (".vision_model.", ".vision_tower.", ".visual."))
        and "merger" not in name
    )
