"""Rejection sampling, as a plugin: sample several replies to each prompt, and imitate the best.

crosstune train job.yaml --plugins examples/best_of_n.py --trainer best_of_n --reward final_number
"""

import numpy as np

from crosstune import Example, OnlineTrainer, Registry, Rollouts, Tokens, TrainerConfig, option, options
from crosstune.rewards import Rewards, reward_inputs


@options
class BestOfNConfig(TrainerConfig):
    reward: object = option(default="exact_match", help="A reward's name, or `file.py:function`.")
    n: int = option(default=8, help="Replies to each prompt.", at_least=1)
    longest: int = option(default=256, help="Tokens in a reply.", at_least=1)


@Registry.register("trainer", "best_of_n")
class BestOfNTrainer(OnlineTrainer):
    config_class = BestOfNConfig

    def configure(self, rows, model_config):
        self.rewards, self.max_new_tokens = Rewards(self.config.reward, "reward"), self.config.longest
        return self.config

    def rollout(self, learner, prompts):
        n, longest = self.config.n, self.config.longest
        groups = learner.sample(prompts.token_ids, n=n, max_new_tokens=longest, seed=prompts.seed)
        each, replies = prompts.repeated(n), [reply for group in groups for reply in group]
        inputs = reward_inputs(each.rows, replies, learner.tokenizer, prompts=each.contents)
        scores = learner.on_main(lambda: self.rewards.score(*inputs, each.places).tolist())
        scores = np.nan_to_num(scores).reshape(-1, n)
        best = [group[row.argmax()] for group, row in zip(groups, scores, strict=True) if row.max() > 0]
        labels = [[-100] * len(reply.prompt_ids) + reply.token_ids for reply in best]
        examples = [Example(Tokens(r.prompt_ids + r.token_ids, x)) for r, x in zip(best, labels, strict=True)]
        return Rollouts(examples, metrics={"reward": scores.mean()})

    def loss(self, outputs, xp):
        return -outputs.logprobs
