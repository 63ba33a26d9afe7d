"""What a loss knows of its whole step, and the metrics that hooks add to an evaluation."""

import pytest

from crosstune import SFTConfig, SFTTrainer, UserError
from tests import runs

ROWS = runs.token_rows(4)


class Centred(SFTTrainer):
    traces = 0

    def step_statistics(self, outputs, xp):
        return {"moments": xp.stack([outputs.logprobs, outputs.logprobs**2], axis=1)}

    def loss(self, outputs, xp):
        self.traces += 1
        mean, square = outputs.step_mean("moments")
        weights = 1 + (outputs.step + 1) * (outputs.logprobs - mean) ** 2 / (square - mean**2)
        return -outputs.stop_gradient(weights) * outputs.logprobs


def by_hand(folder, steps):
    """The loss and gradient norm of each step, for weights that don't move."""
    import torch
    import transformers

    model, parts = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    for row in ROWS:
        ids, labels = torch.tensor(row["input_ids"]), torch.tensor(row["labels"])[1:]
        every = model(ids[None]).logits[0, :-1].log_softmax(-1)
        parts.append(every[labels >= 0].gather(1, labels[labels >= 0, None])[:, 0])
    logprobs = torch.cat(parts)
    spread = ((logprobs - logprobs.mean()) ** 2 / logprobs.var(correction=0)).detach()
    for step in range(steps):
        loss = -((1 + (step + 1) * spread) * logprobs).mean()
        gradients = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        yield {
            "loss": loss.item(),
            "grad_norm": torch.cat([each.flatten() for each in gradients]).norm().item(),
        }


def test_the_step_and_its_means_are_the_same_in_any_layout(backend, tiny, tmp_path):
    class CountsTraces:
        def on_step(self):
            counts.append(trainer.traces)

    expected = list(by_hand(tiny, 4))
    for tokens in (1, 512) if backend == "torch" else (1,):
        keys = {"dataset": ROWS, "eval_dataset": ROWS, "learning_rate": 0, "micro_batch_tokens": tokens}
        values, counts = runs.settings(tiny, tmp_path / str(tokens), backend, max_steps=3, **keys), []
        trainer = Centred(SFTConfig(**values), callbacks=[CountsTraces()])
        run = trainer.train()
        runs.assert_same_steps(runs.steps(run.config.output_dir), expected[:3])
        assert run.evaluation["eval_loss"] == pytest.approx(expected[3]["loss"], rel=1e-4)
        assert backend == "torch" or counts[0] == counts[-1]


def test_a_mean_that_nothing_gives_is_explained(tiny, tmp_path):
    class Forgetful(SFTTrainer):
        def loss(self, outputs, xp):
            return outputs.logprobs / outputs.step_mean("size")

    with pytest.raises(UserError, match="step_statistics"):
        Forgetful(SFTConfig(**runs.settings(tiny, tmp_path))).train()


def test_a_hook_adds_metrics_and_cannot_spoil_the_runs_own(tiny, tmp_path, capsys):
    class Hook:
        def on_evaluation(self, run, metrics):
            metrics.update(eval_odd=run.step % 2, step="mine", eval_note="fine")
            del metrics["eval_loss"]

    keys = {"eval_dataset": ROWS, "eval_steps": 1, "max_steps": 2, "load_best_model_at_end": True}
    runs.train(tiny, tmp_path / "out", callbacks=[Hook()], metric_for_best_model="odd", **keys)
    scores = [line for line in runs.lines(tmp_path / "out") if "eval_loss" in line]
    assert [(line["step"], line["eval_odd"], len(line)) for line in scores] == [(1, 1, 3), (2, 0, 3)]
    assert "`eval_note`, which is not a number" in capsys.readouterr().err
    runs.assert_same_bits(tmp_path / "out", tmp_path / "out/checkpoint-1")
    with pytest.raises(UserError, match="Did you mean 'eval_odd'"):
        runs.train(tiny, tmp_path / "typo", callbacks=[Hook()], metric_for_best_model="oddd", **keys)
    assert runs.checkpoints(tmp_path / "typo") == [1]
