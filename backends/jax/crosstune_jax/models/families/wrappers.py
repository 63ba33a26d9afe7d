"""Image-and-text models. A tower and its projector are loaded only for a run that has a use for them."""

from typing import Any

from attrs import evolve

from crosstune_jax.models.architecture import (
    Architecture,
    blueprint,
    describe,
)
from crosstune_jax.models.families import towers

BODY, OLDER_BODY = "model.language_model", "language_model.model"


def wrapper(config: Any, body: str = BODY) -> Architecture:
    """The family of `text_config`, under the names that it has inside the published class."""
    text = describe(config.text_config)

    def inside(name: str) -> str:
        return body + name.removeprefix("model") if name.startswith("model.") else name

    parts = {part: inside(name) for part, name in text.parts.items()}
    return evolve(text, config=config, parts=parts, layer_prefix=inside(text.layer_prefix))


def gemma3(config: Any) -> Architecture:
    return evolve(
        wrapper(config),
        saved_body=OLDER_BODY,
        logit_cap=None,  # transformers never applies `final_logit_softcapping` inside this wrapper.
        image_encoder=blueprint(towers.gemma3),
        sees_whole_images=True,
    )


def gemma4(config: Any) -> Architecture:
    ids = config.image_token_id, config.video_token_id, config.audio_token_id
    return evolve(wrapper(config), placeholder_ids=tuple(each for each in ids if each is not None))


def idefics3(config: Any) -> Architecture:
    return evolve(wrapper(config, "model.text_model"), image_encoder=blueprint(towers.idefics3))


def mistral3(config: Any) -> Architecture:
    return evolve(wrapper(config), saved_body=OLDER_BODY)


def qwen3_5(config: Any) -> Architecture:
    sections = config.text_config.rope_parameters.get("mrope_section", (11, 11, 10))
    return evolve(wrapper(config), image_encoder=blueprint(towers.qwen3_5), rope_sections=tuple(sections))
