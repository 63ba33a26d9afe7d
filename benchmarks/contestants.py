"""Runs one job with one trainer, and prints its timings as JSON. `train.py` starts a process for each."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from jobs import JOBS, Job, Rows


class Clock:
    """Tokens and time, at the end of each step."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.ends: list[float] = []
        self.extra_seconds = 0.0
        """Work for all the steps that is done before the first, such as a reference pass."""

    def result(self, **more: Any) -> dict[str, Any]:
        """The first step is warm-up, and is left out along with its share of the work done ahead."""
        timed = sum(self.tokens[1:])
        seconds = self.ends[-1] - self.ends[0] + self.extra_seconds * timed / sum(self.tokens)
        return {"tokens": timed, "seconds": seconds, "first_step_at": self.ends[0], **more}

    def counting(self, owner: Any, name: str) -> None:
        """Add the time spent in a method to `extra_seconds`."""
        method = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.time()
            try:
                return method(*args, **kwargs)
            finally:
                self.extra_seconds += time.time() - start

        setattr(owner, name, timed)


def with_crosstune(
    job: Job, rows: Rows, test_rows: Rows | None, steps: int, settings: dict[str, Any]
) -> dict[str, Any]:
    import crosstune
    from crosstune.run.reference import References

    clock = Clock()
    clock.counting(References, "compute")

    class Watch:
        def on_step(self, result: crosstune.StepResult) -> None:
            clock.tokens.append(result.tokens)
            clock.ends.append(time.time())

    trainer_class = crosstune.Registry.get_or_raise("trainer", job.trainer)
    config = trainer_class.config_class(
        **{
            key: getattr(job, key)
            for key in ("model", "batch_size", "learning_rate", "warmup_steps", "lora_r", "shuffle")
        },
        max_length=job.max_length,
        chat_template=job.chat_template(),
        max_steps=steps,
        precision="fp32",
        save_steps=0,
        **settings,
    )
    run = trainer_class(config, train_dataset=rows, eval_dataset=test_rows, callbacks=[Watch()]).train()
    return clock.result(accuracy=run.evaluation.get("eval_accuracy"))


def with_trl(
    job: Job, rows: Rows, test_rows: Rows | None, steps: int, settings: dict[str, Any]
) -> dict[str, Any]:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    clock = Clock()
    clock.counting(trl.DPOTrainer, "_precompute_ref_logps")
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    tokenizer.chat_template = job.chat_template() or tokenizer.chat_template
    trainer_class, config_class = (
        (trl.DPOTrainer, trl.DPOConfig) if job.trainer == "dpo" else (trl.SFTTrainer, trl.SFTConfig)
    )
    # Like crosstune, TRL learns only the reply when it is given apart from the prompt.
    if job.trainer == "sft":
        rows = [{**row, "prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]
        rows = [{key: value for key, value in row.items() if key != "messages"} for row in rows]
    lora = job.lora_r and peft.LoraConfig(
        r=job.lora_r, lora_alpha=2 * job.lora_r, target_modules="all-linear"
    )
    trainer = trainer_class(
        transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32),
        args=config_class(**{"max_length": job.max_length, **_arguments(job, steps, settings)}),
        train_dataset=datasets.Dataset.from_list(rows, on_mixed_types="use_json"),
        processing_class=tokenizer,
        peft_config=lora or None,
        callbacks=[_callback(clock, lambda: trainer._total_train_tokens)],
    )
    trainer.train()
    return clock.result()


def with_transformers(
    job: Job, rows: Rows, test_rows: Rows | None, steps: int, settings: dict[str, Any]
) -> dict[str, Any]:
    import transformers

    clock, seen = Clock(), [0]
    names = sorted({row["label"] for row in rows})
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)

    def encoded(these: Rows) -> Rows:
        return [{**tokenizer(row["text"]), "labels": names.index(row["label"])} for row in these]

    class Counting(transformers.Trainer):
        def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            seen[0] += int(inputs["attention_mask"].sum())
            return super().training_step(model, inputs, *args, **kwargs)

    transformers.set_seed(42)
    trainer = Counting(
        transformers.AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=len(names)),
        transformers.TrainingArguments(**_arguments(job, steps, settings)),
        train_dataset=encoded(rows),
        processing_class=tokenizer,
        callbacks=[_callback(clock, lambda: seen[0])],
    )
    trainer.train()
    if test_rows is None:
        return clock.result()
    predicted = trainer.predict(encoded(test_rows))
    return clock.result(accuracy=float((predicted.predictions.argmax(-1) == predicted.label_ids).mean()))


def _arguments(job: Job, steps: int, settings: dict[str, Any]) -> dict[str, Any]:
    micro_batch = settings["micro_batch"]
    return {
        "output_dir": "out",
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": job.batch_size // micro_batch,
        "per_device_eval_batch_size": 64,
        "learning_rate": job.learning_rate,
        "warmup_steps": job.warmup_steps,
        "max_steps": steps,
        "train_sampling_strategy": "random" if job.shuffle else "sequential",
        "gradient_checkpointing": False,
        "bf16": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **{key: value for key, value in settings.items() if key != "micro_batch"},
    }


def _callback(clock: Clock, tokens_so_far: Any) -> Any:
    import transformers

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            clock.tokens.append(tokens_so_far() - sum(clock.tokens))
            clock.ends.append(time.time())

    return Watch()


if __name__ == "__main__":
    order = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    os.chdir(Path(sys.argv[1]).parent)
    runner = {"trl": with_trl, "transformers": with_transformers}.get(order["contestant"], with_crosstune)
    result = runner(JOBS[order["job"]], order["rows"], order["test_rows"], order["steps"], order["settings"])
    Path("result.json").write_text(json.dumps(result), encoding="utf-8")
