"""The plan of a run: everything that can be settled, and refused, before any weights load."""

import logging
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import attrs

from crosstune.backend.engine import Task
from crosstune.backend.optimization import scale_patterns
from crosstune.backend.rules import named_rule
from crosstune.backend.vision import Vision
from crosstune.config.components import build_component, component_name
from crosstune.config.schema import changed, own_value
from crosstune.data.feeds.feed import Data
from crosstune.data.formats.rows import view
from crosstune.data.images.reader import ImageReader
from crosstune.data.pipeline import open_feeds, packer_splits, training_rows
from crosstune.data.tokens.encoder import Encoder
from crosstune.data.tokens.lengths import LongText
from crosstune.data.tokens.prompt_encoder import PromptEncoder
from crosstune.data.tokens.tokenizer import load_tokenizer
from crosstune.data.tokens.vocabulary import read_roles
from crosstune.errors import UserError
from crosstune.layout.build import Reading
from crosstune.models.base import BaseModel, as_checkpointed, find_model, fitted_config
from crosstune.models.configs import has_dropout, without_dropout
from crosstune.models.freeze import Freeze
from crosstune.models.heads import saved_head
from crosstune.models.lora import plan_lora
from crosstune.models.options import ModelOptions
from crosstune.models.spec import ModelSpec
from crosstune.registry import Registry
from crosstune.run import defaults
from crosstune.run.devices import Devices
from crosstune.run.exam import Exam, evaluation_rewards, set_exam
from crosstune.run.images import has_images, image_reader, plan_vision
from crosstune.run.options import TrainerConfig
from crosstune.run.recipe import Configure, Recipe
from crosstune.storage.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


@attrs.frozen(kw_only=True, eq=False)
class Plan:
    config: TrainerConfig
    """With every default filled in."""
    recipe: Recipe
    tokenizer: Any
    encoder: Encoder
    data: Data
    total_steps: int | None
    base: BaseModel
    """The model as it was found."""
    model_config: Any
    """The transformers config that is saved: fitted to the run, but with its dropout."""
    spec: ModelSpec
    """The model as an engine gets it."""
    exam: Exam | None = None
    """What is asked and scored at each evaluation, if `eval_reward_funcs` is set."""
    vision: Vision | None = None
    """If the model will or may be given images."""

    @property
    def steps_per_epoch(self) -> int | None:
        return _steps_per_epoch(self.data, self.recipe)

    @property
    def pad_id(self) -> int | None:
        """The pad id of a saved classifier. transformers can't batch one that has none."""
        own = getattr(self.model_config.get_text_config(), "pad_token_id", None)
        return self.tokenizer.pad_token_id if own is None else own  # type: ignore[no-any-return]

    @property
    def reading(self) -> Reading:
        return Reading(
            unit=self.recipe.unit,
            causal=self.spec.causal,
            classifies=self.spec.head.pools,
            tags=self.spec.head.tags,
            pad_id=self.pad_id,
            rope_threshold=self.spec.rope_threshold,
        )

    @property
    def why_no_trees(self) -> str | None:
        """Why sharing prefixes would change what is learned, if it would."""
        if not self.spec.causal:
            return "an encoder's tokens see what follows them"
        if has_dropout(self.spec.config) or (self.spec.lora and self.spec.lora.dropout):
            return "each sample needs its own dropout (see `disable_dropout`)"
        return None

    @property
    def balance_weight(self) -> float:
        """The coefficient of experts' balance loss."""
        text, asked = self.model_config.get_text_config(), own_value(self.config, "router_aux_loss_coef")
        if asked is None and self.spec.head.predicts_tokens and getattr(text, "output_router_logits", False):
            asked = getattr(text, "router_aux_loss_coef", None)
        return asked or 0.0

    @property
    def needs(self) -> dict[str, str]:
        """The features that an engine must have, each with what asks for it."""
        config, trainer = self.config, f"The trainer {self.config.trainer}"
        wanted = [
            (True, str(self.spec.head), trainer),
            (self.recipe.objective.score_logits, "score_logits", trainer),
            (self.spec.lora, "lora", "LoRA"),
            (self.spec.lora and self.spec.lora.dora, "dora", "DoRA"),
            (self.spec.lora and self.spec.lora.has_patterns, "lora_patterns", "A rank or alpha pattern"),
            (self.spec.freeze, "freeze", "`freeze`"),
            (config.load_in_4bit, "4bit", "`load_in_4bit`"),
            (config.precision == "fp16", "fp16", "`precision: fp16`"),
            (own_value(config, "context_parallel") > 1, "context_parallel", "`context_parallel`"),
            (named_rule(config, config.backend), "rules", f"`optim: {config.optim}`"),
            (scale_patterns(config), "lr_scales", "`lr_scales`"),
            (config.share_prefixes is True, "prefix_trees", "`share_prefixes: true`"),
            (own_value(config, "router_aux_loss_coef"), "balance", "`router_aux_loss_coef`"),
            (config.sample_prompts, "generation", "`sample_prompts`"),
            (self.recipe.online, "generation", trainer),
            (self.recipe.online, "temperature", trainer),
            (has_images(self.data), "images", "Data with images"),
            (self.exam, "generation", "`eval_reward_funcs`"),
        ]
        return {feature: cause for is_wanted, feature, cause in wanted if is_wanted}

    def task(self) -> Task:
        """What an engine is built from."""
        recipe, lora = self.recipe, self.spec.lora
        adapter_is_new = lora is not None and lora.stored is None
        # An online trainer's rollouts are scored once, however many steps they serve.
        live_reference = recipe.needs_reference and adapter_is_new and not recipe.online
        return Task(
            model=self.spec,
            objective=attrs.evolve(recipe.objective, live_reference=live_reference),
            options=self.config,
            frozen={name: _frozen_spec(self, name, source) for name, source in recipe.frozen_models.items()},
            adapt_model=recipe.adapt_model,
            vision=self.vision,
        )


def make_plan(
    given: TrainerConfig,
    head: str,
    configure: Configure,
    devices: Devices | None,
    *,
    resumed: Checkpoint | None = None,
    feeds: bool = True,
) -> Plan:
    """Resolve a config. This loads no weights, and writes nothing but the token cache.

    Without `feeds`, the datasets are not tokenised: the caller will bring its own rows.
    """
    base = find_model(given, head, given.seed)
    _check_head(base.spec, given)
    rewards = evaluation_rewards(given, base.spec.head) if feeds and given.eval_dataset is not None else None
    tokenizer = plan_tokenizer(given, base.tokenizer)
    images = image_reader(given, base, tokenizer)
    model_config = fitted_config(base.spec, tokenizer, set(read_roles(given.special_tokens or {})[0]))
    lora = plan_lora(given, base.spec, _new_token_ids(base.spec, tokenizer, given))
    if lora and given.from_scratch:
        raise UserError("LoRA would freeze random weights. Remove `lora_r` or `from_scratch`.")
    if given.load_in_4bit and not lora:
        raise UserError(
            "4-bit weights can't be trained, only adapted. Set `lora_r`, or remove `load_in_4bit`."
        )

    filled = defaults.for_devices(given, devices, resumed.manifest if resumed else None)
    filled = defaults.for_model(filled, model_config, lora)
    config, recipe = configure(filled, map(view, training_rows(filled)), model_config)
    spec = attrs.evolve(base.spec, config=model_config, lora=lora, freeze=Freeze(own_value(config, "freeze")))
    if resumed:
        spec = as_checkpointed(spec, resumed.folder)
    encoder = _encoder(config, recipe, tokenizer, model_config, images, packs=feeds)
    data = Data(None, {})
    if feeds:
        data = _feeds(config, encoder, recipe, resuming=resumed is not None)
    config, vision = plan_vision(config, spec, images, data if feeds else None, resumed)
    total_steps = _total_steps(config, _steps_per_epoch(data, recipe))
    return Plan(
        config=defaults.in_whole_steps(config, total_steps),
        recipe=recipe,
        tokenizer=tokenizer,
        encoder=encoder,
        data=data,
        total_steps=total_steps,
        base=base,
        model_config=spec.config,
        spec=_without_dropout(spec) if config.disable_dropout else spec,
        exam=set_exam(rewards, data, config, recipe, encoder, model_config) if rewards else None,
        vision=vision,
    )


def with_evaluation(plan: Plan, eval_dataset: Any) -> Plan:
    """The plan with these evaluation sets as all its data."""
    config = changed(plan.config, dataset=None, streaming=False, eval_dataset=eval_dataset)
    data, exam = _feeds(config, plan.encoder, plan.recipe), None
    if has_images(data) and not plan.vision:
        raise UserError(
            "These rows have images, and the model was loaded for none. Use `crosstune.evaluate`."
        )
    if rewards := evaluation_rewards(config, plan.spec.head):
        exam = set_exam(rewards, data, config, plan.recipe, plan.encoder, plan.model_config)
    return attrs.evolve(plan, data=data, exam=exam)


def plan_tokenizer(given: TrainerConfig, of_model: str | None) -> Any:
    return load_tokenizer(
        given,
        of_model,
        trust_remote_code=given.trust_remote_code,
        texts=lambda: (text for row in training_rows(given) for text in _strings(row.data)),
    )


def takes_features(collator: Any, backend: str | None) -> bool:
    """Whether the config's `collator` is transformers-style, and so sets targets and not shapes."""
    name = component_name("collator", collator)
    metadata = Registry.get_metadata("collator", name, backend=backend) if name else None
    return bool(metadata and metadata.get("takes_features"))


def _encoder(
    config: TrainerConfig,
    recipe: Recipe,
    tokenizer: Any,
    model_config: Any,
    images: ImageReader,
    *,
    packs: bool,
) -> Encoder:
    assert config.max_length is not None
    data_collator = recipe.data_collator
    if takes_features(config.collator, config.backend):
        if data_collator is not None:
            raise UserError("Both `collator` and `data_collator` set the targets. Keep one.")
        offered = {"tokenizer": tokenizer, "processing_class": tokenizer}
        data_collator = build_component("collator", config.collator, config.backend, offered=offered)
    long_text: LongText = "split" if recipe.splits_long_text else "cut"
    if packer_splits(config, config.backend):
        long_text = "keep" if packs else "split"
    if recipe.online and data_collator is not None:
        raise UserError(f"The trainer {config.trainer} sets its own targets. Remove the collator.")
    kind = partial(PromptEncoder, room=recipe.online.max_new_tokens) if recipe.online else Encoder
    return kind(
        tokenizer,
        config,
        recipe.transform,
        max_length=config.max_length,
        long_text=long_text,
        formatting_func=recipe.formatting_func,
        data_collator=data_collator,
        vocab_size=model_config.get_text_config().vocab_size,
        images=images,
    )


def _feeds(config: TrainerConfig, encoder: Encoder, recipe: Recipe, *, resuming: bool = False) -> Data:
    online = recipe.online
    sizes = (online.prompts_per_rollout, online.prompts_per_evaluation) if online else None
    return open_feeds(config, encoder, recipe.stratify, config.backend, resuming=resuming, batch_sizes=sizes)


def _steps_per_epoch(data: Data, recipe: Recipe) -> int | None:
    if data.train is None or data.train.steps_per_epoch is None:
        return None
    return data.train.steps_per_epoch * (recipe.online.steps_per_rollout if recipe.online else 1)


def _total_steps(config: TrainerConfig, steps_per_epoch: int | None) -> int | None:
    if config.max_steps or steps_per_epoch is None:
        return config.max_steps
    return math.ceil(round(config.num_train_epochs * steps_per_epoch, 6))


def _without_dropout(spec: ModelSpec) -> ModelSpec:
    lora = spec.lora and attrs.evolve(spec.lora, dropout=0.0)
    config = without_dropout(spec.config)
    if spec.head.tags:
        config.classifier_dropout = 0.0  # Where this is unset, a decoder's token classifier drops a tenth.
    return attrs.evolve(spec, config=config, lora=lora, dropout=False)


def _frozen_spec(plan: Plan, name: str, source: str) -> ModelSpec:
    options = ModelOptions(model=source, trust_remote_code=plan.config.trust_remote_code)
    spec = find_model(options, "tokens").spec
    theirs, ours = (each.config.get_text_config().vocab_size for each in (spec, plan.spec))
    if theirs != ours:
        raise UserError(f"The {name} has {theirs} tokens and the model {ours}. They must share a vocabulary.")
    if spec.lora:
        raise UserError(f"The {name} {source} is an adapter. Merge it with `crosstune export` first.")
    return _without_dropout(spec)


def _check_head(spec: ModelSpec, config: TrainerConfig) -> None:
    saved = saved_head(None if spec.from_scratch else getattr(spec.config, "architectures", None))
    if (
        spec.head.predicts_tokens
        and spec.config.is_encoder_decoder
        and "Causal" not in (spec.architecture or "")
    ):
        raise UserError(
            f"This {spec.config.model_type} model is an encoder-decoder, which crosstune doesn't train. "
            "Use a causal language model."
        )
    if spec.head.predicts_tokens and (saved.pools or not spec.causal):
        raise UserError(
            f"The trainer {config.trainer} predicts tokens, but this {spec.config.model_type} model is "
            f"{'an encoder' if saved.predicts_tokens else saved.noun}. Use `trainer: classify`, or a causal "
            "language model."
        )
    if spec.head.tags and not (spec.architecture or getattr(spec.config, "auto_map", None)):
        raise UserError(
            f"transformers has no token classifier for {spec.config.model_type} models, so nothing could "
            "load the result. Use another family, such as BERT, ModernBERT, Llama or Qwen."
        )


def _new_token_ids(spec: ModelSpec, tokenizer: Any, config: TrainerConfig) -> set[int]:
    """Tokens past the model's vocabulary, and added ones that landed in its spare rows."""
    vocabulary = tokenizer.get_vocab()
    ids = set(range(spec.config.get_text_config().vocab_size, max(vocabulary.values()) + 1))
    named = _strings([config.added_tokens, config.special_tokens])
    if outside := [i for i in config.lora_token_rows if not 0 <= i <= max(vocabulary.values())]:
        raise UserError(f"`lora_token_rows` has {outside[0]}, which is no token's id.")
    return ids | {vocabulary[token] for token in named if token in vocabulary}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
