"""Both trainers take two steps of plain SGD on the same rollouts, so their weights move by their gradients.

The first step's ratios are 1. It is long enough for the second's to be clipped, and for there to be a KL.
"""

from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from crosstune import Reply

RATE, GROUP, LONGEST = 0.5, 3, 7
ROWS = [{"prompt": text} for text in ("One", "Two, or so", "Three")]
_random = np.random.default_rng(0)
# The second and the fifth are cut short. The fourth has a tool's result in it.
IDS = [[*_random.integers(67, 69, n).tolist(), 2][:LONGEST] for n in (1, 7, 3, 6, 7, 0, 2, 4, 5)]
OWN = [[index != 3 or at not in (2, 3) for at in range(len(ids))] for index, ids in enumerate(IDS)]
FIRST = [1.0, 0.0, 0.3, 2.0, None, -1.0, 0.5, 0.5, 0.5]
SECOND = [None, 1.0, 0.0, 0.2, None, 0.7, 1.0, 1.0, 1.0]

CASES = {
    "dapo": {"epsilon_high": 0.28, "temperature": 0.7, "mask_truncated_completions": True},
    "grpo": {"loss_type": "grpo", "beta": 0.3, "delta": 1.05, "epsilon": 0.02, "scale_rewards": "batch"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": False, "beta": 0.3, "use_bias_correction_kl": False},
    "bnpo": {"loss_type": "bnpo", "multi_objective_aggregation": "normalize_then_sum"},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.1, "mask_truncated_completions": True},
    "sapo": {"loss_type": "sapo", "sapo_temperature_neg": 3.0},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.1, "beta": 0.1},
    "rloo": {"beta": 0.2, "normalize_advantages": True, "reward_clip_range": (-0.2, 1.9)},
    "sequence_mask": {"vllm_importance_sampling_clip_max": 1.5},
    "token_truncate": {
        "vllm_importance_sampling_mode": "token_truncate",
        "vllm_importance_sampling_clip_min": 0.8,
    },
}


def first(**_):
    return FIRST


def second(**_):
    return SECOND


def sampled_logprobs(index):
    return [-1.8 - 0.1 * (at % 3) if own else 0.0 for at, own in enumerate(OWN[index])]


def fixed_rollouts(prompts, trainer):
    ids = [trainer.processing_class.encode(prompt) for prompt in prompts]
    logprobs = list(map(sampled_logprobs, range(len(IDS))))
    return {"prompt_ids": ids, "completion_ids": IDS, "logprobs": logprobs, "env_mask": OWN}


def fixed_sampler(learner, prompts, respond, **rules):
    def turn(index, part, **fields):
        return Reply("", IDS[index][part], np.array(sampled_logprobs(index)[part]), "stop", **fields)

    rollouts = [[turn(index, slice(None))] for index in range(len(IDS))]
    rollouts[3] = [turn(3, slice(2), response_ids=IDS[3][2:4]), turn(3, slice(4, None))]
    return rollouts


def common(case):
    keys = {"num_generations": GROUP, "max_completion_length": LONGEST, "num_iterations": 2, "max_steps": 2}
    keys |= {"learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    return keys | {"reward_weights": [1.0, 0.5], **CASES[case]}


@pytest.fixture(scope="module")
def by_trl(request, talker, tmp_path_factory):
    trl, case = pytest.importorskip("trl"), request.param
    from datasets import Dataset

    kind = "RLOO" if case == "rloo" else "GRPO"
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    plain = {
        "optim": "sgd",
        "bf16": False,
        "use_cpu": True,
        "gradient_checkpointing": False,
        "shuffle_dataset": False,
    }
    arguments = getattr(trl, f"{kind}Config")(
        str(tmp_path_factory.mktemp("trl")),
        per_device_train_batch_size=len(IDS),
        **common(case),
        **quiet,
        **plain,
    )
    custom = {} if case == "rloo" else {"rollout_func": fixed_rollouts}
    trainer = getattr(trl, f"{kind}Trainer")(
        str(talker), [first, second], arguments, Dataset.from_list(ROWS), **custom
    )
    if case == "rloo":
        trainer._generate_single_turn = lambda *_, **__: IDS
    if "_mask" in case or "_truncate" in case:
        trainer.use_vllm, trainer.vllm_generation = True, SimpleNamespace(sync_weights=lambda: None)
        trainer._last_loaded_step = None
    trainer.train()
    weights = {name: tensor.numpy() for name, tensor in trainer.model.state_dict().items()}
    return case, trainer.state.log_history[:2], weights


def torch_sgd(groups, options):
    import torch

    return torch.optim.SGD(groups, lr=RATE)


def jax_sgd(options, decayed):
    import optax

    return optax.sgd(1.0)


# The cases left out on jax differ from others only in what numpy computes.
@pytest.mark.parametrize(
    ("by_trl", "backend"),
    [(case, "torch") for case in CASES]
    + [(case, "jax") for case in CASES if case not in ("dr_grpo", "bnpo", "dapo")],
    indirect=["by_trl"],
)
def test_losses_and_gradients(by_trl, backend, train, register, talker):
    case, logged, expected = by_trl
    register("optimizer", {"torch": torch_sgd, "jax": jax_sgd}[backend], "plain_sgd", backend=backend)
    keys = {"rollout_func": fixed_rollouts}
    if case == "rloo":
        keys = {"trainer": "rloo", "rollout_func": lambda *given: fixed_rollouts(*given) | {"env_mask": None}}
    elif "_mask" in case or "_truncate" in case:
        keys = {"sampler": register("sampler", fixed_sampler, "fixed")}
    keys |= {"dataset": ROWS, "shuffle": False, "batch_size": len(IDS), "reward_funcs": [first, second]}
    ours = train(backend=backend, optim="plain_sgd", save_steps=0, **common(case), **keys)

    np.testing.assert_allclose(ours["loss"], [step["loss"] for step in logged], rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(ours["grad_norm"], [step["grad_norm"] for step in logged], rtol=1e-4)
    before, after = load_file(talker / "model.safetensors"), ours.weights
    for name, start in before.items():
        assert np.abs(after[name] - expected[name]).max() <= 1e-4 * np.abs(expected[name] - start).max(), name

    for metric in ("reward", "reward_std", "completions/mean_length"):
        assert ours[metric][0] == pytest.approx(logged[0][metric], rel=1e-4), metric
    if case != "sapo":
        assert ours["clip_ratio"][0] == 0 < ours["clip_ratio"][1]
    if case in ("grpo", "dr_grpo"):  # With a KL term every token is computed, as TRL's are.
        for metric, theirs in {
            "kl": "kl",
            "entropy": "entropy",
            "clip_ratio": "clip_ratio/region_mean",
        }.items():
            assert ours[metric][1] == pytest.approx(logged[1][theirs], rel=1e-4), metric
    if "_mask" in case or "_truncate" in case:
        assert 0 < ours["sampling/out_of_bounds"][0] < 1
