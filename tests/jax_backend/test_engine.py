import collections

import attrs
import jax
import numpy as np
import pytest
from flax import nnx

import crosstune_jax
from crosstune import UserError
from crosstune.backend import Lora, ModelSpec, Objective
from crosstune_jax import backend, decoder, generate, plugin
from crosstune_jax.programs import memory_errors
from tests.jax_backend import reference
from tests.jax_backend.cases import (
    assert_close,
    batch_of,
    first_gradients,
    initial_spec,
    make_engine,
    make_task,
    random_ids,
    sample,
    take_step,
    tiny_config,
)
from tests.jax_backend.reference import torch

SAMPLES = [sample(ids) for ids in random_ids(40, 25, 33)]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Several chunks, the last part full, in a size that divides nothing."""
    monkeypatch.setattr(backend, "CPU_CHUNK", 24)


def test_steps_equal_torch_adamw_and_continue_from_saved_state(tmp_path):
    model, spec = reference.saved_model(tmp_path, tiny_config())
    groups = [
        {"params": [w for w in model.parameters() if (w.ndim > 1) == decays], "weight_decay": 2.0 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.95), eps=1e-5)
    options = {"weight_decay": 2.0, "adam_beta1": 0.8, "adam_beta2": 0.95, "adam_epsilon": 1e-5}
    engine = make_engine(spec, max_grad_norm=0.5, gradient_checkpointing=True, **options)
    for step in range(6):
        if step == 3:
            weights, state = dict(engine.weights()), dict(engine.optimizer_state())
            for slot in ("exp_avg", "exp_avg_sq"):
                expected = {n: optimizer.state[w][slot].numpy() for n, w in model.named_parameters()}
                assert_close({name: state[f"{name}.{slot}"] for name in weights}, expected)
            engine = make_engine(spec, max_grad_norm=0.5, **options)
            engine.load_weights(weights)
            engine.load_optimizer_state(state, step)
        rate, loss = 0.002 * (step + 1), -reference.all_logprobs(model, SAMPLES).sum()
        reference.gradients(model, loss)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        found = take_step(engine, [batch_of(SAMPLES[:1])], [batch_of(SAMPLES[1:])], rate=rate)
        assert found == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def test_a_loss_that_is_not_finite_never_reaches_the_weights():
    engine = make_engine(
        initial_spec(), Objective(loss=lambda out, xp: out["extra"] - out["times"] * out.logprobs)
    )
    before = dict(engine.weights())

    def step(extra, times):
        return take_step(engine, [batch_of([sample(*random_ids(20), extra=extra, times=times)])], rate=0.1)

    assert not np.isfinite(step(np.inf, 1.0)[0])
    assert not np.isfinite(step(0.0, 1e30)[1])
    assert_close(dict(engine.weights()), before, 0)
    assert not any(tensor.any() for _, tensor in engine.optimizer_state())
    assert np.isfinite(step(0.0, 1.0)).all()


def test_a_loss_over_pairs_and_whole_distributions(tmp_path):
    model, spec = reference.saved_model(tmp_path / "student", tiny_config())
    teacher, teacher_spec = reference.saved_model(tmp_path / "teacher", tiny_config("gpt2"), seed=1)
    pairs = [sample(*random_ids(30, 22, seed=seed)) for seed in (0, 1)]

    def loss(outputs, xp):
        # The second term is infinite for a target whose log-probability was left at zero.
        first, second = outputs.members(outputs.sum(outputs.logprobs) / 10)
        unlikely = xp.mean(xp.log(-outputs.logprobs)) * 0
        return xp.logaddexp(0, second - first) + outputs.members(outputs.mean(outputs.scores))[0] + unlikely

    def distance(logits, others, xp):
        return xp.mean((logits - others["teacher"]) ** 2, axis=1)

    total = 0
    for first, second in (pair.sequences for pair in pairs):
        margin = (reference.logprobs(model, first).sum() - reference.logprobs(model, second).sum()) / 10
        gap = (reference.logits(model, first) - reference.logits(teacher, first))[2:-1]
        total += torch.nn.functional.softplus(-margin) + gap.square().mean()

    engine = make_engine(spec, Objective(loss=loss, score_logits=distance), {"teacher": teacher_spec})
    batch = batch_of(pairs, unit="group")
    assert engine.evaluate([batch])["loss"] == pytest.approx(total.item(), rel=1e-5)
    assert take_step(engine, [batch])[0] == pytest.approx(total.item(), rel=1e-5)
    assert_close(first_gradients(engine), reference.gradients(model, total))


def test_each_bucket_compiles_once(caplog):
    engine = make_engine(initial_spec())
    rows = [random_ids(100), random_ids(*[6] * 20), random_ids(200, 9), random_ids(5), random_ids(*[5] * 50)]
    batches = [batch_of([sample(ids, first_target=1 + i % 3) for ids in row]) for i, row in enumerate(rows)]
    batches.append(batch_of([sample(*random_ids(90))] * 2, share=True))
    with jax.log_compiles():
        for step, batch in enumerate(batches):
            engine.accumulate([batch], scale=1 / (step + 1), seed=2**40 * step, last=True)
            engine.update(1e-3 * step)
    compiled = collections.Counter(m.split()[1] for m in caplog.messages if m.startswith("Compiling"))
    assert compiled.pop("jit(accumulate)") == len({batch.sizes[0] for batch in batches}) == 2
    assert set(compiled.values()) == {1}


def test_memory_grows_linearly_and_no_array_is_tokens_by_vocabulary():
    from crosstune_jax.topology import lower

    task = make_task(initial_spec(vocab_size=8192), gradient_checkpointing=True)
    step, _ = backend.outline_step(
        task, backend.JaxBackend().connect(task.options), jax.devices()[:1], present=False
    )
    short, long = (
        lower(step, task.options, n)[0].compile().memory_analysis().temp_size_in_bytes for n in (8192, 32768)
    )
    assert long < 4.2 * short
    assert long < 32768 * 8192


def test_the_update_copies_no_gradients_and_clearing_them_takes_no_memory():
    engine = make_engine(initial_spec(vocab_size=40_000))
    optimizer, trained, one = engine._optimizer, engine._step.state().trained, np.float32(1)
    gradients = optimizer.gradient_shapes
    with engine._programs.running():
        update = optimizer.update.lower(trained, optimizer.state_shapes, gradients, one, one, one)
        update, clear = (
            each.compile().memory_analysis() for each in (update, optimizer.clear.lower(gradients))
        )
    size = sum(value.nbytes for value in trained.values())
    assert update.temp_size_in_bytes < 2.5 * size  # XLA copies the two moments.
    assert clear.temp_size_in_bytes == 0 and clear.alias_size_in_bytes == size


def test_dropout_follows_the_seed_and_is_off_in_evaluation():
    rates = {"resid_pdrop": 0.2, "embd_pdrop": 0.2, "attn_pdrop": 0.2}
    spec, batch = initial_spec("gpt2", **rates), batch_of(SAMPLES)
    kept, recomputed = (make_engine(spec, gradient_checkpointing=flag) for flag in (False, True))
    first, again, other = (take_step(kept, [batch], seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert take_step(recomputed, [batch], seed=1) == pytest.approx(first, rel=1e-5)
    assert kept.evaluate([batch]) == make_engine(initial_spec("gpt2")).evaluate([batch])


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "phi3", "qwen3_5_text", "gpt_oss", "gemma4"])
def test_generation_gives_the_logits_of_a_whole_pass(family, tmp_path, monkeypatch):
    monkeypatch.setattr(generate, "SMALLEST_CACHE", 8)
    monkeypatch.setattr(decoder, "CPU_SHAPES", decoder.CPU_SHAPES._replace(prefill_tokens=(4,)))
    changes = {"max_position_embeddings": 19} if family == "gpt2" else {}
    if family == "phi3":
        scaling = {"type": "longrope", "short_factor": [1.0, 2.0], "long_factor": [3.0, 9.0]}
        changes = {"rope_scaling": scaling, "original_max_position_embeddings": 14}
    model, spec = reference.saved_model(tmp_path, tiny_config(family, **changes))
    (ids,) = random_ids(11)

    def choose(logits):
        assert_close(logits, reference.logits(model, sample(ids).sequences[0])[-1].detach())
        ids.append(int(logits.argsort()[-2]))
        return ids[-1]

    tokens = list(make_engine(spec).generate(list(ids), 10, choose))
    assert tokens == ids[11:]
    # GPT-2 stops where its positions end.
    assert len(tokens) == (9 if family == "gpt2" else 10)


class Noisy(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, ids, mode):
        x = self.inner(ids, mode)
        return x + jax.random.uniform(mode.key(), x.shape) if mode.training else x


def add_noise(model):
    model.embed_tokens = Noisy(model.embed_tokens)


@pytest.mark.parametrize("by_plugin", [True, False])
def test_a_loaded_module_trains_in_place_with_its_wrappers(by_plugin, tmp_path):
    from transformers import AutoModelForCausalLM

    original, _ = reference.saved_model(tmp_path / "base", tiny_config())
    module, batch = crosstune_jax.load_model(tmp_path / "base"), batch_of(SAMPLES)
    assert module.name_or_path == str(tmp_path / "base")
    if not by_plugin:
        add_noise(module)
    grown = tiny_config(vocab_size=100)
    config = module.config if by_plugin else grown
    engine = make_engine(
        ModelSpec(config=config, native=module), adapt_model=add_noise if by_plugin else None
    )
    assert engine.native is module
    quiet = engine.evaluate([batch])["loss"]
    if by_plugin:
        assert quiet == pytest.approx(-reference.all_logprobs(original, SAMPLES).sum().item(), rel=1e-5)
    assert take_step(engine, [batch], rate=0.01)[0] != pytest.approx(quiet, rel=1e-3)

    module.save_pretrained(tmp_path / "out")
    saved, sequence = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), SAMPLES[0].sequences[0]
    assert saved.config.vocab_size == config.vocab_size
    assert not torch.allclose(saved.model.norm.weight, original.model.norm.weight)
    logits = nnx.jit(lambda module, ids: module(ids))(module, sequence.input_ids)
    assert_close(logits, reference.logits(saved, sequence).detach())


def test_a_loaded_language_model_becomes_a_classifier_with_lora(tmp_path):
    _, spec = reference.saved_model(tmp_path, tiny_config())
    module = crosstune_jax.load_model(tmp_path)
    spec = attrs.evolve(spec, config=tiny_config(num_labels=3), head="classes", lora=Lora(rank=2, alpha=2))
    own, read = make_engine(attrs.evolve(spec, source=None, native=module)), make_engine(spec)
    assert_close(dict(own.weights()), dict(read.weights()), 0)
    batch = batch_of([sample(*random_ids(9), first_target=9, label=1)], unit="sample", classifies=True)
    assert take_step(own, [batch]) == take_step(read, [batch])


def test_a_transformers_model_is_read(tmp_path):
    model, spec = reference.saved_model(tmp_path, tiny_config("qwen3"))
    engine = make_engine(attrs.evolve(spec, source=None, native=model))
    assert_close(dict(engine.weights()), {n: w.detach().numpy() for n, w in model.named_parameters()}, 0)


def test_mistakes_are_named():
    engine = make_engine(initial_spec("gpt2", max_position_embeddings=16))
    with pytest.raises(UserError, match="positions for 16"):
        engine.evaluate([batch_of(SAMPLES)])
    with pytest.raises(UserError, match="Token 500 is outside"):
        engine.evaluate([batch_of([sample([3, 4, 5, 500])])])


def test_running_out_of_memory_is_a_memory_error():
    with pytest.raises(MemoryError), memory_errors():
        jax.numpy.zeros(2**46).block_until_ready()


@pytest.mark.parametrize(("device", "priority"), [("0x0063", 20), ("0x0042", 5)])
def test_a_tpu_is_found_on_the_pci_bus(device, priority, tmp_path, monkeypatch):
    (slot := tmp_path / "0000:00:04.0").mkdir()
    (slot / "vendor").write_text("0x1ae0\n")
    (slot / "device").write_text(f"{device}\n")
    monkeypatch.setattr(plugin, "PCI_DEVICES", tmp_path)
    assert plugin.priority() == priority
