"""From files and rows to tokens with tags. No weights are loaded."""

import json
import logging

import pytest

from crosstune import Registry, UserError


@pytest.fixture
def inspect(base, command, tmp_path):
    """For each sequence, its tokens, with the tag's id after those that have one."""
    from transformers import AutoTokenizer

    def run(dataset, family="bert", **keys):
        if isinstance(dataset, list):
            (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, dataset)))
            dataset = tmp_path / "rows.jsonl"
        model = base(family, weights=False)
        config = {"trainer": "tag", "model": model, "dataset": dataset, **keys}
        (tmp_path / "run.json").write_text(json.dumps(config, default=str))
        tokenizer = AutoTokenizer.from_pretrained(model)
        lines = map(json.loads, command("inspect", tmp_path / "run.json", "--json").splitlines())
        return [
            " ".join(
                token + ("" if label < 0 else f"/{label}")
                for token, label in zip(
                    tokenizer.convert_ids_to_tokens(line["input_ids"]), line["labels"], strict=True
                )
            )
            for line in lines
        ]

    return run


def row(words, tags):
    return {"tokens": words.split(" "), "tags": tags.split()}


def test_the_targets_are_those_of_transformers_example(base, command, example, sentences):
    from transformers import AutoTokenizer

    model = base("bert", weights=False)
    flags = ["--trainer", "tag", "--model", model, "--dataset", example / "train.conll"]
    names, tokenizer = (
        ["O", "B-LOC", "I-LOC", "B-ORG", "I-ORG", "B-PER", "I-PER"],
        AutoTokenizer.from_pretrained(model),
    )
    lines = map(json.loads, command("inspect", *flags, "--json").splitlines())
    for line, sentence in zip(lines, sentences, strict=True):
        theirs = tokenizer(sentence["tokens"], is_split_into_words=True)
        labels = [-100] * len(theirs["input_ids"])
        for word, tag in enumerate(sentence["tags"]):
            labels[theirs.word_ids().index(word)] = names.index(tag)
        assert (line["input_ids"], line["labels"]) == (theirs["input_ids"], labels)
    assert "[CLS] m⟦/B-PER⟧ira o⟦/I-PER⟧kafor" in command("inspect", *flags).replace("[[", "⟦").replace(
        "]]", "⟧"
    )


@pytest.mark.parametrize(
    ("family", "expected"), [("roberta", "<s> x/0 Ġthe/1 Ġ Ã/0 © </s>"), ("gpt2", "x/0 Ġthe/1 Ġ Ã/0 ©")]
)
def test_byte_level_words_have_their_spaces(inspect, family, expected):
    assert inspect([row("x the é", "A B A")], family) == [expected]


def test_a_word_with_no_token_keeps_its_tag(inspect, caplog):
    assert inspect([row("\u200b in  the \u200b", "B A B A B")]) == [
        "[CLS] [UNK]/1 in/0 [UNK]/1 the/0 [UNK]/1 [SEP]"
    ]
    assert "no token of its own: 1, such as '\\u200b', ''" in caplog.text


@pytest.mark.parametrize(
    ("keys", "expected", "warning"),
    [
        ({}, ["in/0 a/1 ##b ##c", "the/0 d/1 ##e"], "read in several windows: 1"),
        ({"overlong": "truncate"}, ["in/0 a/1 ##b ##c the/0"], "truncated to max_length: 1"),
        ({"overlong": "truncate", "truncation_side": "left"}, ["a/1 ##b ##c the/0 d/1 ##e"], "truncated"),
        ({"max_length": 4}, ["in/0", "a/1 ##b", "the/0", "d/1 ##e"], "a word that is longer than max_length"),
    ],
)
def test_a_long_row_is_divided_between_words(inspect, caplog, keys, expected, warning):
    found = inspect([row("in abc the de", "A B A B")], **{"max_length": 8} | keys)
    assert found == [f"[CLS] {window} [SEP]" for window in expected]
    assert warning in caplog.text


@pytest.mark.parametrize("form", ["parquet", "folder"])
def test_class_labels_give_the_names_and_their_order(inspect, form, tmp_path, caplog):
    import datasets

    caplog.set_level(logging.INFO, "crosstune")
    tags = datasets.List(datasets.ClassLabel(names=["O", "B-PER", "I-PER", "B-LOC"]))
    features = datasets.Features({"tokens": datasets.List(datasets.Value("string")), "ner_tags": tags})
    data = datasets.Dataset.from_list([{"tokens": ["a", "in"], "ner_tags": [3, 0]}], features)
    path = tmp_path / f"data.{form}"
    (data.to_parquet if form == "parquet" else data.save_to_disk)(path)
    assert inspect(path) == ["[CLS] a/3 in/0 [SEP]"]
    assert "4 tags: O, B-PER, I-PER, B-LOC" in caplog.text
    assert inspect(path, label_names=["B-LOC", "O"]) == ["[CLS] a/0 in/1 [SEP]"]


def test_plain_ids_and_words_with_no_tag(inspect, caplog):
    rows = [{"words": ["a", "b", "c", "d"], "labels": [2, None, -100, 0]}]
    assert inspect(rows) == inspect(rows, label_names=["O", "B-X", "I-X"]) == ["[CLS] a/2 b c d/0 [SEP]"]
    assert caplog.text.count("ids with no names") == 1


@pytest.mark.parametrize(
    "cells", ['"[""a"", ""in""]","[1, 0]"', "\"['a', 'in']\",\"['B', 'A']\"", "a in,B A"]
)
def test_lists_in_a_table(inspect, tmp_path, cells):
    (tmp_path / "rows.csv").write_text(f"tokens,tags\n{cells}\n")
    assert inspect(tmp_path / "rows.csv") == ["[CLS] a/1 in/0 [SEP]"]


@pytest.mark.parametrize(
    ("bad", "keys", "message"),
    [
        (row("a b", "A"), {}, "line 2: The row has 2 words and 1 tags"),
        (row("a", "C"), {"label_names": ["A", "B"]}, "line 2: The tag 'C' is not among the 2 known"),
        (row("a", "0"), {}, "Some tags are names, such as 'A', and some are ids"),
        ({"tokens": ["a"], "tags": [-1]}, {}, "`tags` holds -1"),
        ({"tokens": "['a' 'b']", "tags": "['A' 'B']"}, {}, "`tokens` must be a list"),
        (row("a", "A"), {"columns": {"tags": "pos"}}, "There is no column 'pos'"),
        (row("a", "A"), {"max_length": 3, "overlong": "error"}, "line 1: The row has 4 tokens"),
        (row("a", "A"), {"trainer": "sft", "family": "gpt2"}, "use `trainer: tag`"),
    ],
)
def test_mistakes_are_named(inspect, bad, keys, message):
    with pytest.raises(UserError, match=message):
        inspect([{"tokens": ["a", "b"], "ner_tags": ["A", "B"]}, bad], **keys)


def test_a_family_with_no_token_classifier_is_refused(inspect, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "lfm2"}')
    with pytest.raises(UserError, match="transformers has no token classifier for lfm2"):
        inspect([row("a b", "A B")], model=tmp_path)


class File:
    def __init__(self, text):
        self.text = text

    def lines(self):
        return enumerate(self.text.splitlines(keepends=True), 1)

    def note(self, what, where):
        pass


def read(text, kind="conll"):
    return list(Registry.create("source", kind)(File(text)))


def test_conll_2003():
    text = "-DOCSTART- -X- -X- O\n\n# sent_id = 1\n# # I-NP O\nOslo NNP B-NP B-LOC\n \n\n1 CD B-NP O"
    (place, first), (_, second) = read(text)
    assert (place, first["tokens"], first["ner_tags"]) == ("line 4", ["#", "Oslo"], ["O", "B-LOC"])
    assert second == {"tokens": ["1"], "pos_tags": ["CD"], "chunk_tags": ["B-NP"], "ner_tags": ["O"]}


def test_two_columns_keep_odd_words():
    text = "# newdoc\n#tag\tO\nNew York\tB-LOC\t\r\n\u00a0\tO\n\n# O\n"
    assert [found for _, found in read(text)] == [
        {"tokens": ["#tag", "New York", "\u00a0"], "tags": ["O", "B-LOC", "O"]},
        {"tokens": ["#"], "tags": ["O"]},
    ]


def test_numbered_words_are_not_taken_for_the_words():
    assert list(read("1\tOslo\tB-LOC\n2\t.\tO\n")[0][1]) == ["column_1", "column_2", "column_3"]


def test_a_line_that_lacks_its_tag_is_a_bad_row(inspect, tmp_path):
    (tmp_path / "rows.conll").write_text("a A\nb B\n\nc A\nd\n")
    with pytest.raises(UserError, match=r"rows\.conll, line 5: The line has 1 columns and the file 2"):
        inspect(tmp_path / "rows.conll")
    assert inspect(tmp_path / "rows.conll", on_bad_row="skip") == ["[CLS] a/0 b/1 [SEP]"]


def test_conllu(inspect, tmp_path):
    words = [
        ("1-2", "del", "_"),
        ("1", "de", "ADP"),
        ("2", "el", "DET"),
        ("2.1", "es", "AUX"),
        ("3", "a", "X"),
    ]
    lines = ["\t".join([number, word, "_", tag, *"______"]) for number, word, tag in words]
    (tmp_path / "rows.conllu").write_text("\n".join(["# text = del a", *lines, ""]))
    assert inspect(tmp_path / "rows.conllu") == ["[CLS] d/0 ##e e/1 ##l a/2 [SEP]"]
