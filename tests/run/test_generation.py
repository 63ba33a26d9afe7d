import json

import pytest
import torch
import transformers

from crosstune.testing import tiny_model
from tests import reference, runs

GREETING = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Grüß dich"}]
MEMORISE = {"dataset": [{"messages": GREETING}], "max_steps": 40, "learning_rate": 2e-2}


def test_a_learned_reply_streams_and_stops_at_the_end_of_its_turn(backend, tmp_path, cli):
    # The base model's EOS is 0, and turns end in 2.
    base = tiny_model(tmp_path / "base", eos_token_id=0)
    runs.train(base, tmp_path / "out", sample_prompts=["Hi"], **MEMORISE)
    assert runs.lines(tmp_path / "out")[-1] == {"step": 40, "prompt": "Hi", "generation": "Grüß dich"}
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == [2, 0]
    status, out, _ = cli("generate", "--model", tmp_path / "out", "--prompt", "Hi", "--backend", backend)
    assert (status, out) == (0, "Grüß dich\n")


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_greedy_text_is_that_of_transformers(backend, family, tmp_path, cli):
    folder = reference.save_family(tmp_path, family, tie_word_embeddings=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(GREETING[:1], add_generation_prompt=True, return_dict=False)
    ids = reference.load(folder).generate(torch.tensor([prompt]), max_new_tokens=20, repetition_penalty=1.5)[
        0, len(prompt) :
    ]
    flags = ["--max-new-tokens", 20, "--repetition-penalty", 1.5, "--backend", backend]
    _, out, _ = cli("generate", "--model", folder, "--prompt", "Hi", *flags)
    assert len(set(ids.tolist())) > 5
    assert out == tokenizer.decode(ids, skip_special_tokens=True) + "\n"
