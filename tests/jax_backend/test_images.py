import attrs
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import crosstune_jax
from crosstune import UserError
from crosstune.backend import Lora, ModelSpec, Objective
from crosstune_jax import decoder
from crosstune_jax.models.vision.patches import _stretched
from tests.jax_backend import reference
from tests.jax_backend.cases import (
    assert_close,
    assert_each_close,
    batch_of,
    first_gradients,
    initial_spec,
    take_step,
)
from tests.jax_backend.image_cases import TOKEN, config_of, engine_of, samples_of, vision_of
from tests.jax_backend.reference import torch


def logits(model, ids, images):
    ids, pixels = torch.tensor(ids)[None].long(), [image.source for image in images]
    axis = int(model.config.model_type in ("idefics3", "smolvlm"))
    more = {n: torch.tensor(np.concatenate([p[n] for p in pixels], axis)) for n in (pixels or [{}])[0]}
    if types := {"gemma3": "token_type_ids", "qwen3_5_moe": "mm_token_type_ids"}.get(model.config.model_type):
        more[types] = (ids == TOKEN).long()
    return model(input_ids=ids, use_cache=False, **more).logits[0]


def loss_of(model, samples):
    def one(sample):
        (sequence,) = sample.sequences
        found, labels = logits(model, sequence.input_ids, sample.images), torch.tensor(sequence.labels).long()
        return torch.nn.functional.cross_entropy(found[:-1], labels[1:], reduction="sum")

    return sum(map(one, samples))


def without_key_biases(gradients):
    """A softmax ignores them, so their gradients are rounding errors."""
    return {name: each for name, each in gradients.items() if not name.endswith("k_proj.bias")}


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "qwen3_5_moe"])
def test_every_gradient_and_a_reply_equal_transformers(family, tmp_path, monkeypatch):
    model, spec = reference.saved_model(tmp_path / "base", config_of(family))
    samples, vision = samples_of(family), vision_of()
    engine, loss = engine_of(spec, vision), loss_of(model, samples)
    assert take_step(engine, [batch_of(samples, share=True)])[0] == pytest.approx(loss.item(), rel=1e-5)
    assert vision.processor.asked == [-1, -3]
    unused = {name: np.zeros(weight.shape, np.float32) for name, weight in model.named_parameters()}
    expected = reference.as_stored(model, unused | reference.gradients(model, loss), tmp_path / "gradients")
    assert_each_close(without_key_biases(first_gradients(engine)), without_key_biases(expected))

    # The first pass of the prompt would end inside an image.
    monkeypatch.setattr(decoder, "CPU_SHAPES", decoder.CPU_SHAPES._replace(prefill_tokens=(8,)))
    prompt, images, seen = samples[2].sequences[0].input_ids[:-8].tolist(), samples[2].images, []
    reply = list(engine.generate(prompt, 2, lambda logits: seen.append(logits) or 5, images))
    assert_close(seen, logits(model, prompt + reply[:1], images)[-2:].detach())


def test_an_adapter_on_the_tower_equals_peft_and_applies_when_frozen(tmp_path):
    peft = pytest.importorskip("peft")
    model, spec = reference.saved_model(tmp_path / "base", config_of("idefics3"))
    samples = samples_of("idefics3")
    batch, plain = batch_of(samples), loss_of(model, samples).item()
    gain = Objective(loss=lambda out, xp: out.reference_logprobs - out.logprobs, live_reference=True)
    engine = engine_of(attrs.evolve(spec, lora=Lora(rank=2, alpha=4)), vision_of(), gain)
    take_step(engine, [batch], rate=0.05)
    engine.native.save_pretrained(tmp_path / "adapter")
    saved = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert all(
        any(part in name for name in saved) for part in ("fc1.lora_B", "modality_projection.proj.weight")
    )
    tuned = loss_of(peft.PeftModel.from_pretrained(model, tmp_path / "adapter"), samples).item()
    assert take_step(engine, [batch])[0] + plain == pytest.approx(tuned, rel=1e-5)

    continued = attrs.evolve(spec, lora=Lora.in_folder(tmp_path / "adapter"))
    engine = engine_of(continued, vision := vision_of(freeze_tower=True, freeze_projector=True), gain)
    for _ in range(2):
        assert engine.evaluate([batch])["loss"] + plain == pytest.approx(tuned, rel=1e-5)
    assert vision.processor.asked == [-1, -3]
    for each in (engine, engine_of(continued, None)):
        assert_close(dict(each.weights()), saved, 0)
        assert all("text_model" in name for name in each.native.trained())


def test_a_projector_trains_beside_a_frozen_tower_under_the_published_names(tmp_path):
    model, spec = reference.saved_model(tmp_path / "base", config_of("gemma3"))
    file, samples = tmp_path / "base/model.safetensors", samples_of("gemma3")
    published = {
        n.replace("vision_tower.", "vision_tower.vision_model."): t for n, t in load_file(file).items()
    }
    save_file(published, file)
    native = crosstune_jax.load_model(tmp_path / "base")
    engine = engine_of(ModelSpec(config=spec.config, native=native), vision_of(freeze_tower=True))
    take_step(engine, [batch_of(samples)])
    found, expected = first_gradients(engine), reference.gradients(model, loss_of(model, samples))
    assert set(found) == {name for name in published if "tower" not in name}
    own = [name for name in found if "projector" in name]
    assert_each_close({name: found[name] for name in own}, {name: expected[f"model.{name}"] for name in own})
    native.save_pretrained(tmp_path / "out")
    assert_close(load_file(tmp_path / "out/model.safetensors"), published, 0)

    save_file({name: each for name, each in published.items() if "tower" not in name}, file)
    engine = engine_of(spec, vision_of())
    with pytest.raises(UserError, match=r"its weights lack model\.vision_tower"):
        engine.evaluate([batch_of(samples)])


def test_a_family_without_a_tower_says_so():
    assert "no tower for mistral3" in engine_of(initial_spec("mistral3"), vision_of()).why_no_images


@pytest.mark.parametrize("side", [26, 27, 32])
def test_the_published_sizes_round_positions_as_transformers_does(side):
    boundaries = torch.arange(1 / side, 1.0, 1 / side)
    for count in range(1, side + 1):
        fractions = torch.arange(count, dtype=torch.float32) * (1.0 / torch.tensor(count))
        expected = torch.bucketize(fractions, boundaries, right=True)
        assert _stretched(np.arange(side) < count, side)[:count].tolist() == expected.tolist()
