"""Trains one tiny model with crosstune, and checks every step against transformers' own forward pass."""

import logging
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

import crosstune
from crosstune.models.weights import Weights
from crosstune.storage.export import ExportOptions, export
from tools.sweep.tiny import auto_class, save_tiny

TOLERANCE, RATE = 1e-4, 1e-3
Row = dict[str, list[int]]


class WrongError(Exception):
    pass


def nested_rows() -> list[Row]:
    """A long prefix that has a long and a short one inside it, and a row that shares nothing."""
    trunk, bough, twig, *leaves = (
        np.random.default_rng(size).integers(3, 250, size).tolist() for size in (34, 33, 3, 9, 2, 6, 12, 27)
    )
    paths = [trunk + bough, trunk + bough, trunk + twig, trunk + twig, []]
    rows = [path + leaf for path, leaf in zip(paths, leaves, strict=True)]
    return [{"input_ids": ids, "labels": [-100] * 5 + ids[5:]} for ids in rows]


def load_published(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    model, found = auto_class(config).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if problems := {kind: sorted(names)[:2] for kind, names in found.items() if names}:
        raise WrongError(f"loading it gives {problems}")
    return model.eval()


def mean_loss(model: Any, rows: list[Row]) -> torch.Tensor:
    """A row at a time."""
    losses = []
    for row in rows:
        logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1]
        labels = torch.tensor(row["labels"][1:])
        losses.append(torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100])
    return torch.cat(losses).mean()


def reference_steps(model: Any, rows: list[Row], count: int = 2) -> list[tuple[float, float]]:
    """The loss and the gradient's norm of each step."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, steps = torch.optim.AdamW(trained, lr=RATE, weight_decay=0.0), []
    for _ in range(count):
        (loss := mean_loss(model, rows)).backward()
        # In fp32, the norm of a large tensor is wrong in its fourth digit.
        norm = torch.nn.utils.get_total_norm([p.grad.double() for p in trained if p.grad is not None])
        torch.nn.utils.clip_grads_with_norm_(trained, 1.0, norm)
        steps.append((loss.item(), norm.item()))
        optimizer.step()
        optimizer.zero_grad()
    return steps


def _require_close(got: Any, expected: Any, what: str) -> None:
    if not np.allclose(got, expected, rtol=TOLERANCE, atol=0):
        raise WrongError(f"{what}: {got}, where transformers has {expected}")


def _learner(base: Path, backend: str, **settings: Any) -> Any:
    usual = {"precision": "fp32", "learning_rate": RATE, "disable_dropout": True, "max_length": 80}
    return crosstune.load(model=str(base), backend=backend, **usual, **settings)


def _steps(learner: Any, rows: list[Row]) -> list[tuple[float, float]]:
    return [(step.loss, step.grad_norm) for step in (learner.step(rows) for _ in range(2))]


def _check_whole(folder: Path, base: Path, loss: float, rows: list[Row]) -> None:
    model = load_published(folder)
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}  # Either name will do.
    if changed := (set(Weights.in_folder(folder)) ^ set(Weights.in_folder(base))) - tied:
        raise WrongError(f"the output and the base differ in having {sorted(changed)[:2]}")
    names = [transformers.AutoConfig.from_pretrained(each).architectures for each in (folder, base)]
    if names[0] != names[1]:
        raise WrongError(f"the output is a {names[0]}")
    _require_close(loss, mean_loss(model, rows).item(), "the output's loss")


def check_full(base: Path, backend: str, expected: list[tuple[float, float]], rows: list[Row]) -> str | None:
    """Gives the reason why the batches were not prefix trees, if there is one."""
    learner = _learner(base, backend)
    _require_close(_steps(learner, rows), expected, "loss and gradient norm")
    learner.save(folder := base.parent / f"full-{backend}")
    _check_whole(folder, base, learner.evaluate(rows)["eval_loss"], rows)
    return learner.engine.why_no_trees  # type: ignore[no-any-return]


def check_lora(base: Path, backend: str, rows: list[Row]) -> str | None:
    """PEFT trains on from our first weights. What we trained is then loaded by PEFT, and merged."""
    learner, folder = _learner(base, backend, lora_r=2), base.parent / f"lora-{backend}"
    remarks = []

    def saved() -> Any:
        learner.save(folder)
        model = _in_peft(base, folder)
        if not _holds(model, folder):
            for name, parameter in _factors(model).items():
                parameter.data = torch.from_numpy(Weights.in_folder(folder, "adapter_model")[name])
            model.save_pretrained(own := base.parent / "peft")
            if _holds(_in_peft(base, own), folder):
                raise WrongError("PEFT doesn't load the adapter")
            remarks.append("PEFT misnames even its own adapters as it loads them, so use `export`")
        return model

    expected = reference_steps(saved(), rows)
    _require_close(_steps(learner, rows), expected, "with LoRA, loss and gradient norm")
    learner.step(rows, learning_rate=3e-2)  # So that a part that went missing would show.
    loss = learner.evaluate(rows)["eval_loss"]
    _require_close(loss, mean_loss(saved(), rows).item(), "the adapter's loss")
    export(str(folder), ExportOptions(output_dir=str(merged := base.parent / f"merged-{backend}")))
    _check_whole(merged, base, loss, rows)
    return remarks[0] if remarks else None


def check_sampling(base: Path, backend: str, rows: list[Row]) -> str | None:
    """Gives the reason why the replies were not made in batches, if there is one."""
    learner, model = _learner(base, backend), load_published(base)
    for group in learner.sample([row["input_ids"][:-1] for row in rows[1:]], n=2, max_new_tokens=3):
        reply = group[1]
        logits = model(input_ids=torch.tensor([reply.prompt_ids + reply.token_ids]), use_cache=False).logits[
            0
        ]
        before_each = logits[len(reply.prompt_ids) - 1 : -1].detach().softmax(1)
        expected = before_each[range(len(before_each)), reply.token_ids].tolist()
        _require_close(np.exp(reply.logprobs), expected, "a reply's probabilities")
    return learner.engine.why_no_decoder()  # type: ignore[no-any-return]


def _in_peft(base: Path, adapter: Path) -> Any:
    return peft.PeftModel.from_pretrained(load_published(base), adapter, is_trainable=True).eval()


def _factors(model: Any) -> dict[str, torch.Tensor]:
    return {name.replace(".default", ""): each for name, each in model.named_parameters() if ".lora_" in name}


def _holds(model: Any, adapter: Path) -> bool:
    stored, factors = Weights.in_folder(adapter, "adapter_model"), _factors(model)
    if stored.keys() != factors.keys():
        raise WrongError(
            f"PEFT's adapter and ours differ in having {sorted(stored.keys() ^ factors.keys())[:2]}"
        )
    return all(np.array_equal(stored[name], each.detach()) for name, each in factors.items())


def _outcome(check: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"result": "trained", "detail": check()}
    except crosstune.UserError as error:
        return {"result": "refused", "detail": str(error)}
    except WrongError as error:
        return {"result": "wrong", "detail": str(error)}
    except Exception:
        return {"result": "traceback", "detail": traceback.format_exc(-4)}


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


def trial(model_type: str, backends: tuple[str, ...] = ("torch", "jax")) -> dict[str, Any]:
    """The outcome of each check, or under `unusable` why transformers itself fails."""
    rows, notices, log = nested_rows(), _Notices(), logging.getLogger("crosstune.torch")
    found: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch, "base")
        try:
            save_tiny(base, model_type)
        except Exception as error:
            return {"unusable": f"build: {type(error).__name__}: {error}"}
        try:
            expected = reference_steps(load_published(base), rows)
            _require_close(expected, expected, "its own steps")
        except Exception as error:
            outcome = _outcome(lambda: _steps(_learner(base, "torch"), rows) and None)
            return {"unusable": f"run: {type(error).__name__}: {error}", "torch": outcome}
        level = log.level
        log.setLevel(logging.INFO)
        log.addHandler(notices)
        for backend in backends:
            found[backend] = _outcome(lambda: check_full(base, backend, expected, rows))  # noqa: B023
            if found[backend]["result"] == "trained":
                found[f"{backend} lora"] = _outcome(lambda: check_lora(base, backend, rows))  # noqa: B023
                found[f"{backend} sampling"] = _outcome(lambda: check_sampling(base, backend, rows))  # noqa: B023
        log.removeHandler(notices)
        log.setLevel(level)
    return found | {"notices": list(dict.fromkeys(notices.lines))}
