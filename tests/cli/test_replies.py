"""`generate --dataset` and `chat`."""

import io
import json

import pytest

import crosstune
from crosstune.testing import tiny_model
from tests import reference, runs


def said(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(reference.save_family(tmp_path_factory.mktemp("model"), "llama", tie_word_embeddings=False))


def test_each_row_gets_its_replies_in_the_order_of_the_file(backend, model, tmp_path, cli):
    rows = [{"messages": said(f"Say {'a' * (9 - i)}", "left off")} for i in range(5)]
    flags = [
        "--n",
        2,
        "--temperature",
        1,
        "--seed",
        3,
        "--max-new-tokens",
        9,
        "--stop",
        "e",
        "--backend",
        backend,
    ]
    status, out, _ = cli(
        "generate", "--model", model, "--dataset", runs.write_jsonl(tmp_path / "a.jsonl", rows), *flags
    )
    prompts = [row["messages"][:1] for row in rows]
    expected = crosstune.load(model=model, backend="torch").sample(prompts, 2, 9, stop="e", seed=3)
    assert status == 0
    assert list(map(json.loads, out.splitlines())) == [
        {"row": row, "text": each.text, "token_ids": each.token_ids, "finish_reason": each.finish_reason}
        for row, group in enumerate(expected)
        for each in group
    ]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_prompt_that_leaves_no_room_is_named(family, tmp_path, cli):
    folder = reference.save_family(tmp_path / "model", family, max_position_embeddings=32)
    file = runs.write_jsonl(tmp_path / "a.jsonl", [{"text": "short"}, {"text": "long " * 40}])
    status, out, err = cli("generate", "--model", folder, "--dataset", file)
    assert (status, out) == (2, "") and "a.jsonl" in err and "line 2" in err and "no room" in err
    with pytest.raises(crosstune.UserError, match=r"Prompt 1 has 32 tokens.*no room"):
        crosstune.load(model=str(folder), backend="torch").sample([[5], [5] * 32])


def test_a_reply_ends_where_learned_positions_do(backend, tmp_path):
    folder = reference.save_family(tmp_path, "gpt2", max_position_embeddings=32)
    short, long = crosstune.load(model=str(folder), backend=backend).sample([[5], [5] * 29], 1, 8, 0)
    assert [(len(each.token_ids), each.finish_reason) for each in short + long] == [
        (8, "length"),
        (3, "length"),
    ]


def test_every_end_id_of_the_generation_config_stops_a_reply(tmp_path):
    folder = tiny_model(tmp_path)
    free = crosstune.load(model=folder, backend="torch").sample([[5]], 2, 6)[0]
    ends = [free[0].token_ids[2], free[1].token_ids[4]]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    stopped = crosstune.load(model=folder, backend="torch").sample([[5]], 2, 6)[0]
    assert [each.token_ids for each in stopped] == [free[0].token_ids[:3], free[1].token_ids[:5]]
    assert {each.finish_reason for each in stopped} == {"stop"}


def test_a_piped_chat_keeps_its_history_until_it_is_reset(model, cli, monkeypatch):
    learner, system = (
        crosstune.load(model=model, backend="torch"),
        [{"role": "system", "content": "Be brief"}],
    )

    def reply(*texts):
        return learner.sample([system + said(*texts)], max_new_tokens=8, temperature=0)[0][0].text

    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nAnd?\n/reset\nAnd?\n/exit\nUnread\n"))
    status, out, _ = cli("chat", "--model", model, "--system", "Be brief", "--max-new-tokens", 8)
    expected = [reply("Hi"), reply("Hi", reply("Hi"), "And?"), reply("And?")]
    assert expected[1] != expected[2]
    assert (status, out) == (0, "".join(f"{text}\n" for text in expected))


def test_chat_without_a_template_says_what_to_do(tmp_path, cli):
    folder = tiny_model(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    status, _, err = cli("chat", "--model", folder)
    assert status == 2 and "--chat-template" in err


def test_bytes_that_are_not_text_are_refused(model, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("caf\udce9\n"))
    status, _, err = cli("chat", "--model", model)
    assert status == 2 and "not UTF-8" in err
