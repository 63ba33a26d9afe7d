"""On-policy distillation, as a plugin: the model replies, and learns what a teacher would have said.

crosstune train job.yaml --plugins examples/on_policy_distillation.py --trainer on_policy --teacher NAME
"""

from crosstune import Example, OnlineTrainer, Registry, Rollouts, Tokens, TrainerConfig, option, options


@options
class OnPolicyConfig(TrainerConfig):
    teacher: str = option(default="", help="A model with the same vocabulary.")
    longest: int = option(default=256, help="Tokens in a reply.", at_least=1)


@Registry.register("trainer", "on_policy")
class OnPolicyTrainer(OnlineTrainer):
    config_class = OnPolicyConfig

    def configure(self, rows, model_config):
        self.max_new_tokens = self.config.longest
        return self.config

    def frozen_models(self):
        return {"teacher": self.config.teacher}

    def rollout(self, learner, prompts):
        groups = learner.sample(prompts.token_ids, max_new_tokens=self.config.longest, seed=prompts.seed)
        tokens = [
            Tokens(r.prompt_ids + r.token_ids, [-100] * len(r.prompt_ids) + r.token_ids) for (r,) in groups
        ]
        return Rollouts(list(map(Example, tokens)))

    def score_logits(self, logits, frozen, xp):
        """The reverse KL divergence."""
        own, teachers = log_softmax(logits, xp), log_softmax(frozen["teacher"], xp)
        return xp.sum(xp.exp(own) * (own - teachers), axis=1)

    def loss(self, outputs, xp):
        return outputs.scores


def log_softmax(logits, xp):
    shifted = logits - xp.max(logits, axis=1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=1, keepdims=True))
