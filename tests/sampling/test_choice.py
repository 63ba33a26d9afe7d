import array_api_compat.numpy as xp
import numpy as np
import pytest

from crosstune.backend import Draws
from crosstune.run.sampling import SamplingOptions
from crosstune.sampling.choice import draw_noise
from crosstune.sampling.rollout import Rollout, Stops

PLACES = [3, 200, 256, 599]
"""Two in one block of the vocabulary, and the last in one that isn't full."""


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, [0, 1, 0, 0]),
        ({"temperature": 1}, [0.1, 0.5, 0.25, 0.15]),
        ({"top_k": 2}, [0, 2 / 3, 1 / 3, 0]),
        ({"top_p": 0.8}, [0, 5 / 9, 2.5 / 9, 1.5 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"min_p": 0.25}, [0, 5 / 9, 2.5 / 9, 1.5 / 9]),
        ({"temperature": 0.5, "top_k": 2}, [0, 0.8, 0.2, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 2 / 3, 1 / 3, 0]),
        ({"temperature": 1, "repetition_penalty": 2}, [0.1 / 0.75, 1 / 3, 1 / 3, 0.2]),
    ],
)
def test_draws_fit_the_distribution(rules, expected):
    count, choose = 3000, SamplingOptions(**rules).chooser
    logits = np.full((count, 600), -np.inf, np.float32)
    logits[:, PLACES] = np.log([0.1, 0.5, 0.25, 0.15])
    noise = draw_noise([np.random.default_rng(0)] * count, 600) if choose.temperature else None
    seen = logits == logits.max() if choose.repetition_penalty != 1 else None
    tokens, logprobs = choose(logits, Draws(noise, seen), xp, lambda x, k: -np.sort(-x)[:, :k])

    frequencies, expected = np.bincount(tokens, minlength=600)[PLACES] / count, np.array(expected)
    assert (abs(frequencies - expected) <= 3.5 * np.sqrt(expected * (1 - expected) / count)).all()
    tempered = np.exp(logits[0] / (choose.temperature or 1))
    assert logprobs == pytest.approx(np.log(tempered[tokens] / tempered.sum()), abs=1e-5)


def spoken(pieces, stops):
    """Each piece is a token. Gives the reply, and what could be shown after each token."""
    vocabulary = [b"prompt STOP ", *pieces]
    rules = Stops((), stops, lambda ids: b"".join(vocabulary[i] for i in ids).decode(errors="replace"))
    rollout, shown = Rollout(prompt=[0], index=0, number=0, seed=0, room=len(pieces), stops=rules), []
    while rollout.status == "sampling":
        rollout.add(len(rollout.added) + 1, 0.0)
        shown.append(rollout.settled_text())
    return rollout.turns[0], shown


def test_a_stop_text_is_found_across_tokens_and_never_shown():
    reply, shown = spoken([b"a S", b"Tx", b" ST", b"O", b"P b", b"c"], ["STOP"])
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("a STx ", [1, 2, 3, 4, 5], "stop")
    assert shown == ["a ", "a STx", "a STx ", "a STx ", "a STx "]


def test_a_character_may_be_split_between_tokens():
    reply, shown = spoken([b"\xc3", b"\xbc", b"\xe2\x82", b"\xac", b"x"], ["€"])
    assert (reply.text, len(reply.token_ids), shown) == ("ü", 4, ["", "ü", "ü", "ü"])


def test_a_stop_text_that_the_length_cuts_short_stays():
    reply, shown = spoken([b"a", b"ST"], ["STOP"])
    assert (reply.text, reply.finish_reason, shown) == ("aST", "length", ["a", "aST"])
