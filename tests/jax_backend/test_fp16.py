"""`precision: fp16`, with the core's loss scale."""

import numpy as np

from crosstune.run.loss_scale import LossScale
from crosstune_jax.engine import JaxEngine
from tests import reference, runs


def test_a_step_that_overflows_is_redone_at_a_lower_scale_and_the_run_equals_fp32(
    tiny, tmp_path, monkeypatch
):
    updates, update = [], JaxEngine.update

    def recorded(self, rate, scale):
        totals, norm = update(self, rate, scale)
        updates.append((scale, bool(np.isfinite(norm))))
        return totals, norm

    monkeypatch.setattr(JaxEngine, "update", recorded)
    # This overflows fp16, and neither bf16 nor fp32.
    monkeypatch.setattr("crosstune.run.learner.LossScale", lambda: LossScale(2.0**24))
    rows, recipe = runs.token_rows(24), {"max_steps": 3, "learning_rate": 1e-3}
    found = runs.train(tiny, tmp_path, "jax", dataset=rows, shuffle=False, precision="fp16", **recipe)
    runs.assert_same_steps(found, reference.train(reference.load(tiny), rows, **recipe), 3e-3)
    scales, finite = zip(*updates, strict=True)
    assert not finite[0] and scales[1] == scales[0] / 2 and sum(finite) == 3
