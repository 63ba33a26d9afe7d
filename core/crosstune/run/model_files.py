"""What a run saves beside its weights."""

import copy
from pathlib import Path

from crosstune.models.adapter import Adapter
from crosstune.run.plan import Plan
from crosstune.run.sampling import stop_ids
from crosstune.storage.base_digest import base_digest
from crosstune.storage.model_files import ModelFiles, remote_code
from crosstune.storage.tokenizer_files import companion_files


def model_files(plan: Plan, adapter: Adapter | None, base_name: str | None) -> ModelFiles:
    """This reads all of an adapter's base, and may fetch files, so a run does it once and before step 1."""
    config, generation = copy.deepcopy(plan.model_config), None
    text = config.get_text_config()
    if plan.spec.head.pools:
        text.pad_token_id = plan.pad_id
    if plan.spec.head.predicts_tokens:
        stops = stop_ids(plan)
        ids = {
            "bos_token_id": getattr(text, "bos_token_id", None),
            "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
            "pad_token_id": plan.tokenizer.pad_token_id,
        }
        inherited = {k: v for k, v in plan.base.generation_config.items() if k != "_from_model_config"}
        generation = inherited | {key: value for key, value in ids.items() if value is not None}
    # A model that was passed in may be any revision of a hub name.
    stored = plan.spec.source is not None or Path(base_name or "").is_dir()
    return ModelFiles(
        config=config,
        head=plan.spec.head,
        tokenizer=plan.tokenizer,
        generation_config=generation,
        adapter=adapter,
        base_name=base_name,
        base_digest=base_digest(base_name) if adapter and base_name and stored else None,
        copied=companion_files(plan.tokenizer, [plan.base.tokenizer, config.name_or_path])
        | (plan.vision.processor.saved_files() if plan.vision else {})
        | ({} if adapter else remote_code(config)),
    )
