"""Runs each config of a JSON file, as one process of a cluster."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest

import crosstune
from crosstune.models.parts import StoredTensor
from crosstune.run import output
from crosstune.storage import checkpoint, shards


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


def in_small_files(config):
    """Trains as a large model would, and prints how many bytes this process wrote, checked and loaded."""
    counts = Counter()

    def count(patch, owner, name, kind, size):
        def counted(*arguments, real=getattr(owner, name)):  # noqa: B008
            result = real(*arguments)
            counts[kind] += size(result)
            return result

        patch.setattr(owner, name, counted)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(output, "SHARD_BYTES", 10_000)
        count(patch, shards, "describe", "wrote", lambda file: file["bytes"])
        count(patch, checkpoint, "describe", "checked", lambda file: file["bytes"])
        count(patch, StoredTensor, "_read", "loaded", lambda part: part.nbytes)
        crosstune.train(config)
    print("bytes:", json.dumps(counts), file=sys.stderr)


if __name__ == "__main__":
    for config in json.loads(Path(sys.argv[1]).read_text()):
        may_fail, run = config.pop("may_fail", False), crosstune.train
        for way in (own_loop, in_small_files):
            run = way if config.pop(way.__name__, False) else run
        try:
            run(config)
        except Exception as error:
            if not may_fail:
                raise
            print(f"failed: {error}", file=sys.stderr)
