import json
from pathlib import Path

import pytest

import crosstune

EXAMPLE = Path(__file__).parents[1] / "example"
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "initializer_range": 0.2}


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSTUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["torch", "jax"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def example():
    return EXAMPLE


@pytest.fixture(scope="session")
def sentences():
    blocks = (EXAMPLE / "train.conll").read_text().strip().split("\n\n")
    tables = ([line.split() for line in block.splitlines()] for block in blocks)
    return [{"tokens": [word for word, _ in table], "tags": [tag for _, tag in table]} for table in tables]


def tokenizer_of(family, texts):
    """Small vocabularies, so that most words are several tokens."""
    import transformers

    if family in ("bert", "distilbert"):
        pieces = sorted(
            {mark + each for each in "".join(texts).lower() if each != " " for mark in ("", "##")}
        )
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "in", *pieces]
        return transformers.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})
    kind = transformers.RobertaTokenizer if family == "roberta" else transformers.GPT2Tokenizer
    return kind().train_new_from_iterator([texts], 400, show_progress=False)


@pytest.fixture(scope="session")
def base(tmp_path_factory, sentences):
    """The folder of a family's tiny pretrained model, which has no head for tags."""
    root = tmp_path_factory.mktemp("models")

    def make(family, *, weights=True):
        import transformers

        folder = root / f"{family}-{weights}"
        if folder.exists():
            return folder
        tokenizer = tokenizer_of(family, [" ".join(row["tokens"]) for row in sentences])
        more = {
            "distilbert": {"hidden_dim": 48},
            "gpt2": {},
            "llama": {"intermediate_size": 48, "num_key_value_heads": 2},
        }.get(family, {"intermediate_size": 48})
        ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos")}
        config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **SIZES, **more, **ids)
        for part in (config, tokenizer):
            part.save_pretrained(folder)
        if weights:
            transformers.set_seed(0)
            is_decoder = family in ("gpt2", "llama")
            auto = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModelForMaskedLM
            auto.from_config(config).save_pretrained(folder)
        return folder

    return make


@pytest.fixture
def train(tmp_path):
    """Trains into `tmp_path / out`, and gives the lines of its metrics.jsonl."""

    def run(out="out", **config):
        defaults = {"trainer": "tag", "backend": "torch", "precision": "fp32", "learning_rate": 1e-2}
        crosstune.train(defaults | {"disable_dropout": True} | config, output_dir=tmp_path / out)
        return [json.loads(line) for line in (tmp_path / out / "metrics.jsonl").read_text().splitlines()]

    return run


@pytest.fixture
def command(capsys):
    """Runs `crosstune NAME ...` in this process, and gives what it prints."""

    def run(name, *arguments):
        capsys.readouterr()
        assert not crosstune.Registry.get_or_raise("command", name)(list(map(str, arguments)))
        return capsys.readouterr().out

    return run
