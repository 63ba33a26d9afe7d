"""Runs the job of ./order.json with one trainer, and writes ./result.json. `turns.py` starts this."""

import json
import math
import os
import sys
import zlib
from pathlib import Path
from typing import Any

from clock import Clock
from jobs import Job, Rows, Settings


class Scatter:
    """A reward that differs between any two replies, so each group has a gradient. It counts tokens."""

    __name__ = "scatter"
    tokens = latest = 0

    def __call__(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.latest = sum(map(len, completion_ids))
        self.tokens += self.latest
        return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def with_crosstune(
    job: Job, settings: Settings, rows: Rows, test_rows: Rows | None, clock: Clock
) -> dict[str, Any]:
    import crosstune
    from crosstune.run.reference import References

    clock.watch(References, "compute")

    class Watch:
        def on_step(self, result: crosstune.StepResult) -> None:
            if job.trainer == "grpo":
                clock.step(reward.latest)
            else:
                clock.step(result.tokens, result.computed_tokens, result.target_tokens)

    reward = Scatter()
    if job.trainer == "grpo":
        settings |= {"reward_funcs": [reward], **_sampling(job)}

    keys = "trainer model batch_size learning_rate warmup_steps lora_r shuffle max_length precision"
    run = crosstune.train(
        {key: getattr(job, key) for key in keys.split()} | settings,
        dataset=rows,
        eval_dataset=test_rows,
        chat_template=job.chat_template(),
        max_steps=job.steps,
        max_image_pixels=job.image_pixels,
        save_steps=0,
        callbacks=[Watch()],
    )
    return clock.result(run.evaluation.get("eval_accuracy"))


def with_trl(
    job: Job, settings: Settings, rows: Rows, test_rows: Rows | None, clock: Clock
) -> dict[str, Any]:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    clock.watch(trl.DPOTrainer, "_precompute_ref_logps")
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    tokenizer.chat_template = job.chat_template() or tokenizer.chat_template
    if job.trainer == "grpo":
        reward = Scatter()
        trl.GRPOTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32),
            reward,
            trl.GRPOConfig(**_arguments(job, settings), **_sampling(job), shuffle_dataset=job.shuffle),
            datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[clock.callback(lambda: reward.tokens)],
        ).train()
        return clock.result()
    trainer_class, config_class = (
        (trl.DPOTrainer, trl.DPOConfig) if job.trainer == "dpo" else (trl.SFTTrainer, trl.SFTConfig)
    )
    # Like crosstune, TRL learns only the reply when it is given apart from the prompt.
    if job.trainer == "sft":
        rows = [{**row, "prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]
        rows = [{key: value for key, value in row.items() if key != "messages"} for row in rows]
    loader, targets = transformers.AutoModelForCausalLM, "all-linear"
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    if job.image_pixels:
        loader, targets = transformers.AutoModelForImageTextToText, r".*text_model.*_proj"
        size = {"longest_edge": math.isqrt(job.image_pixels)}
        tokenizer = transformers.AutoProcessor.from_pretrained(job.model, size=size)
        dataset = dataset.cast_column("images", datasets.List(datasets.Image()))
    lora = job.lora_r and peft.LoraConfig(r=job.lora_r, lora_alpha=2 * job.lora_r, target_modules=targets)
    loading = {key: settings.pop(key) for key in ["experts_implementation"] if key in settings}
    trainer = trainer_class(
        loader.from_pretrained(job.model, dtype=torch.float32, **loading),
        args=config_class(**{"max_length": job.max_length, **_arguments(job, settings)}),
        train_dataset=dataset,
        processing_class=tokenizer,
        peft_config=lora or None,
        callbacks=[clock.callback(lambda: trainer._total_train_tokens)],
    )
    trainer.train()
    return clock.result()


def with_transformers(
    job: Job, settings: Settings, rows: Rows, test_rows: Rows | None, clock: Clock
) -> dict[str, Any]:
    """A classifier on texts, or a language model on token ids."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    transformers.set_seed(42)
    if job.trainer == "classify":
        names = sorted({row["label"] for row in rows})
        rows, test_rows = (
            [{**tokenizer(row["text"]), "labels": names.index(row["label"])} for row in each or ()]
            for each in (rows, test_rows)
        )
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            job.model, num_labels=len(names)
        )
        collator = transformers.DataCollatorWithPadding(tokenizer)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
        collator = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)
        if settings.pop("flatten", False):
            collator = transformers.DataCollatorWithFlattening()

    counts = []

    class Counting(transformers.Trainer):
        def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            counts.append(inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).sum())
            return super().training_step(model, inputs, *args, **kwargs)

    arguments = transformers.TrainingArguments(**_arguments(job, settings))
    watch = clock.callback(lambda: int(torch.stack(counts).sum()))
    trainer = Counting(model, arguments, collator, train_dataset=rows, callbacks=[watch])
    trainer.train()
    if not test_rows:
        return clock.result()
    predicted = trainer.predict(test_rows)
    return clock.result(float((predicted.predictions.argmax(-1) == predicted.label_ids).mean()))


def with_easydel(
    job: Job, settings: Settings, rows: Rows, test_rows: Rows | None, clock: Clock
) -> dict[str, Any]:
    """A full fine-tune on chats. It runs in an environment of its own, which `settings["python"]` names."""
    os.environ["ENABLE_DISTRIBUTED_INIT"] = "0"  # Otherwise importing it looks for a cluster.
    import datasets
    import easydel
    import numpy as np
    import transformers

    class Counting(easydel.SFTTrainer):
        def _execute_train_step(self, state: Any, batch: Any) -> Any:
            tokens = sum(int(np.sum(row["attention_mask"])) for row in batch)
            state, metrics, error = super()._execute_train_step(state, batch)
            if error:
                raise error
            clock.step(tokens)
            return state, metrics, error

    # Given text, it would pad each chat to `max_length` before packing it.
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    padding = (
        {} if settings.get("packing") else {"padding": "max_length", "max_length": settings["max_length"]}
    )
    rows = [dict(tokenizer.apply_chat_template(row["messages"], **padding)) for row in rows]
    config = {"attn_mechanism": settings["attention"], "attn_dtype": np.float32}
    arguments = easydel.SFTConfig(
        total_batch_size=settings["rows"],
        max_length=settings["max_length"],
        packing=settings.get("packing", False),
        learning_rate=job.learning_rate,
        max_training_steps=job.steps,
        num_train_epochs=1,
        clip_grad=1.0,
        shuffle_train_dataset=job.shuffle,
        log_grad_norms=False,
        use_wandb=False,
        do_last_save=False,
        save_tpu_preemption_checkpoints=False,
    )
    Counting(
        arguments,
        tokenizer,
        easydel.AutoEasyDeLModelForCausalLM.from_pretrained(job.model, from_torch=True, config_kwargs=config),
        datasets.Dataset.from_list(rows * job.steps),
    ).train()
    return clock.result()


def _sampling(job: Job) -> dict[str, Any]:
    return {"num_generations": job.generations, "max_completion_length": job.completion_length}


def _arguments(job: Job, settings: Settings) -> dict[str, Any]:
    return {
        "output_dir": "out",
        "per_device_train_batch_size": settings["micro_batch"],
        "gradient_accumulation_steps": job.batch_size // settings["micro_batch"],
        "per_device_eval_batch_size": 64,
        "learning_rate": job.learning_rate,
        "warmup_steps": job.warmup_steps,
        "max_steps": job.steps,
        "train_sampling_strategy": "random" if job.shuffle else "sequential",
        "gradient_checkpointing": False,
        "bf16": job.precision == "bf16",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **{key: value for key, value in settings.items() if key != "micro_batch"},
    }


if __name__ == "__main__":
    order = json.loads(Path("order.json").read_text())
    peers = {"trl": with_trl, "transformers": with_transformers, "easydel": with_easydel}
    contestant, settings = order["contestant"], order["settings"]
    settings.pop("python", None)
    if contestant not in peers:
        settings["backend"] = contestant
    job = Job(**order["job"])
    run = peers.get(contestant, with_crosstune)
    result = run(job, settings, order["rows"], order["test_rows"], Clock(job, started=float(sys.argv[1])))
    Path("result.json").write_text(json.dumps(result))
