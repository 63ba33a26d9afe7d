from crosstune.run.loss_scale import FIRST_SCALE, STEPS_BEFORE_DOUBLING, LossScale


def test_a_gradient_that_no_scale_saves_leaves_later_steps_their_scale():
    scale = LossScale()
    assert sum(iter(scale.halve, False)) == 16
    assert scale.value == FIRST_SCALE


def test_the_scale_grows_back_after_steps_in_range():
    scale = LossScale()
    scale.halve()
    for _ in range(STEPS_BEFORE_DOUBLING - 1):
        scale.count_step()
    assert scale.value == FIRST_SCALE / 2
    scale.count_step()
    assert scale.value == FIRST_SCALE
