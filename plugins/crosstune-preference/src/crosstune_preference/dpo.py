"""Direct preference optimisation (Rafailov et al., 2023), and weighted mixes of its variants."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from crosstune import Outputs, UserError, option, options, own_value
from crosstune.compat import Difference, ForeignKeys, Refused
from crosstune_preference.base import PreferenceConfig, PreferenceTrainer, reward_metrics
from crosstune_preference.losses import LOSSES, OF_EACH_SIDE, WITH_NOISE, Pairs, score

LossType = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "discopop", "robust", "exo_pair", "udpo", "nca_pair",
    "bco_pair", "sppo_hard", "apo_zero", "apo_down", "sft", "aot", "aot_unpaired",
]  # fmt: skip
Divergence = Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]


def _names(loss_type: Any) -> list[str]:
    return list(loss_type) if isinstance(loss_type, list | tuple) else [loss_type]


def _smooths_sigmoid(names: list[str]) -> bool:
    """Beside a loss with its own model of label noise, `label_smoothing` is that loss's alone."""
    return "sigmoid" in names and not any(name in names for name in WITH_NOISE)


def _notices(values: Mapping[str, Any]) -> Iterator[str]:
    names = _names(values.get("loss_type", "sigmoid"))
    if values.get("label_smoothing") not in (None, 0, "0", "0.0") and _smooths_sigmoid(names):
        yield "`label_smoothing` applies to the sigmoid loss here. TRL 1.20 ignores it there."
    if "sft" in names:
        yield (
            "The `sft` term counts each pair alike, as TRL's does with one pair in a device's batch. With "
            "more, TRL counts each token of that batch alike."
        )


@options
class DPOConfig(PreferenceConfig):
    """DPO"""

    beta: float = option(default=0.1, help="Higher keeps the model nearer to the reference.", above=0)
    loss_type: LossType | tuple[LossType, ...] = option(
        default="sigmoid", help="A loss, such as sigmoid, ipo, hinge or sft, or a list of them to add up."
    )
    loss_weights: tuple[float, ...] | None = option(
        default=None, help="One for each `loss_type`. Default: 1.", yields=True
    )
    label_smoothing: float = option(
        default=0.0, help="The share of pairs taken to be the wrong way round.", at_least=0, below=0.5
    )
    ld_alpha: float | None = option(
        default=None, help="The weight of the tokens past the shorter answer's end.", at_least=0, yields=True
    )
    f_divergence_type: Divergence = option(
        default="reverse_kl", help="What keeps the model near the reference.", yields=True
    )
    f_alpha_divergence_coef: float = option(default=0.5, help="The α of alpha_divergence.", yields=True)
    discopop_tau: float = option(default=0.05, help="The temperature of discopop.", above=0, yields=True)

    foreign_keys: ClassVar[ForeignKeys] = ForeignKeys(
        rules={
            "rpo_alpha": Refused("Set `loss_type: [sigmoid, sft]` and `loss_weights: [1, ALPHA]`.", (None,))
        },
        defaults={"trl": [Difference("learning_rate", "2e-5 (2e-4 with LoRA)", "1e-6 in TRL's DPOConfig")]},
        notices=_notices,
    )

    def __attrs_post_init__(self) -> None:
        names, weights = _names(self.loss_type), own_value(self, "loss_weights")
        if not names:
            raise UserError("`loss_type` is empty. Name a loss, such as sigmoid.")
        if weights is not None and len(weights) != len(names):
            raise UserError(f"Give a weight for each loss: `loss_weights` is {list(weights)}, for {names}.")
        if (own_value(self, "ld_alpha") or 0) > 1:
            raise UserError(f"`ld_alpha` must be at most 1, not {self.ld_alpha}.")
        unsmoothed = [name for name in names if name in LOSSES and name not in ("sigmoid", *WITH_NOISE)]
        if self.label_smoothing and unsmoothed == names:
            raise UserError(
                f"`loss_type: {', '.join(names)}` has no `label_smoothing`. Remove it, or use sigmoid."
            )
        for name in names:
            self._check_loss(name)

    def _check_loss(self, name: str) -> None:
        if name in ("aot", "aot_unpaired"):
            raise UserError(
                f"`loss_type: {name}` sorts the pairs that share a device's batch, so its result would "
                "depend on how a step is divided among micro-batches and devices. Use another loss."
            )
        if name == "exo_pair" and not self.label_smoothing:
            raise UserError("`loss_type: exo_pair` takes the log of `label_smoothing`. Set that, as to 1e-3.")
        if name in OF_EACH_SIDE and own_value(self, "f_divergence_type") != "reverse_kl":
            raise UserError(
                f"`loss_type: {name}` needs each answer's own reward, which only the reverse KL gives. "
                "Remove `f_divergence_type`, or use another loss."
            )


class DPOTrainer(PreferenceTrainer):
    """Raises the chosen answer's likelihood over the rejected one's, both relative to the starting model."""

    config_class = DPOConfig
    needs_reference = True

    def loss(self, outputs: Outputs, xp: Any) -> Any:
        names, pairs = _names(self.config.loss_type), self._pairs(outputs, xp)
        weights = own_value(self.config, "loss_weights") or [1.0] * len(names)
        for_sigmoid = pairs if _smooths_sigmoid(names) else pairs._replace(smoothing=0.0)
        losses = sum(
            weight * LOSSES[name](for_sigmoid if name == "sigmoid" else pairs, xp)
            for name, weight in zip(names, weights, strict=True)
        )
        metrics = reward_metrics(pairs.beta * pairs.chosen, pairs.beta * pairs.rejected)
        return losses, metrics | ({"nll_loss": pairs.nll} if "sft" in names else {})

    def _pairs(self, outputs: Outputs, xp: Any) -> Pairs:
        config = self.config
        # Subtracted before summing: two long sums that nearly cancel would lose the difference in fp32.
        per_target = outputs.logprobs - outputs.reference_logprobs
        if (ld_alpha := own_value(config, "ld_alpha")) is not None:
            per_target = xp.where(_past_shorter_answer(outputs, xp), ld_alpha * per_target, per_target)
        log_ratios = outputs.sum(per_target)
        divergence = own_value(config, "f_divergence_type")
        scores = score(log_ratios, divergence, own_value(config, "f_alpha_divergence_coef"), xp)
        chosen, rejected = outputs.members(log_ratios)
        return Pairs(
            chosen=chosen,
            rejected=rejected,
            gap=xp.subtract(*outputs.members(scores)),
            mean_gap=xp.subtract(*outputs.members(scores / outputs.lengths)),
            nll=-outputs.members(outputs.mean(outputs.logprobs))[0],
            beta=config.beta,
            smoothing=config.label_smoothing,
            tau=own_value(config, "discopop_tau"),
        )


def _past_shorter_answer(outputs: Outputs, xp: Any) -> Any:
    """[N] Whether a target lies beyond the length of the shorter answer of its pair (Liu et al., 2024)."""
    lengths = outputs.lengths
    shorter = xp.minimum(*outputs.members(lengths))
    # Targets come sequence by sequence, so a running count places each.
    ends = xp.cumulative_sum(lengths) - lengths + xp.reshape(xp.stack([shorter, shorter], axis=1), (-1,))
    return xp.cumulative_sum(xp.ones_like(outputs.logprobs)) > outputs.spread(ends)
