"""Runs each config of a JSON file, as one process of a cluster."""

import gc
import json
import sys
from pathlib import Path

import pytest

import crosstune


def own_loop(config):
    """A few calls of a learner. Each process writes what it got."""
    rows, learner = config.pop("dataset"), crosstune.load(config)
    results = [learner.step(part) for part in (rows[:4], rows[4:5], rows[5:])]
    found = [number for result in results for number in (result.loss, result.grad_norm)]
    found += [
        learner.evaluate(rows[:3])["eval_loss"],
        *(float(each.sum()) for each in learner.logprobs(rows)),
    ]
    # Replicas get unequal shares, and then some get nothing.
    for prompts, n in ((["Count", "Count to ten, and then count back down again", "Hi"], 3), (["Count"], 1)):
        for group in learner.sample(prompts, n, max_new_tokens=4, stop=["e", "t"]):
            found += [number for reply in group for number in (*reply.token_ids, float(reply.logprobs.sum()))]
    learner.save(config["output_dir"])
    with pytest.raises(crosstune.UserError, match="row 1"):
        learner.step([rows[0], {}])
    if learner.cluster.processes > 1:
        with pytest.raises(crosstune.UserError, match="different rows"):
            learner.step([rows[learner.cluster.rank]])
        with pytest.raises(crosstune.UserError, match="different prompts"):
            learner.sample([[5 + learner.cluster.rank]])
    Path(config["output_dir"], f"found-{learner.cluster.rank}.json").write_text(json.dumps(found))
    return found


if __name__ == "__main__":
    gc.set_threshold(100_000)  # As in conftest.py.
    for config in json.loads(Path(sys.argv[1]).read_text()):
        may_fail, run = (
            config.pop("may_fail", False),
            own_loop if config.pop("own_loop", False) else crosstune.train,
        )
        try:
            run(config)
        except Exception as error:
            if not may_fail:
                raise
            print(f"failed: {error}", file=sys.stderr)
