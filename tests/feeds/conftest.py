import attrs
import pytest

from crosstune import options
from crosstune.encoding.encoder import Encoder
from crosstune.encoding.formats import read_example
from crosstune.encoding.options import EncodingOptions
from crosstune.feeds.options import FeedOptions, resolve_batch_size
from crosstune.feeds.prepare import packer_splits, prepare
from crosstune.testing import tiny_tokenizer


@options
class Config(FeedOptions, EncodingOptions):
    pass


@attrs.define
class Preparer:
    """Prepares data as a run does, and keeps the rows that were tokenised for the latest call."""

    tokenizer: object
    encoded: list = attrs.field(factory=list)

    def __call__(self, dataset, *, transform=read_example, stratify=None, resuming=False, **keys):
        formatting_func = keys.pop("formatting_func", None)
        config = Config(dataset=dataset, **{"max_length": 64, **keys})
        encoded = self.encoded = []

        class Watched(Encoder):
            def encode(self, rows, *args, **kwargs):
                encoded.extend(row.index for row in rows)
                return super().encode(rows, *args, **kwargs)

        encoder = Watched(
            self.tokenizer,
            config,
            transform,
            max_length=config.max_length,
            long_text="keep" if packer_splits(config) else "cut",
            formatting_func=formatting_func,
        )
        sizes = {"max_length": config.max_length, "batch_size": resolve_batch_size(config)}
        return prepare(config, encoder, **sizes, stratify=stratify, resuming=resuming)


@pytest.fixture(scope="session")
def byte_tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def make(byte_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSTUNE_CACHE", str(tmp_path / "cache"))
    return Preparer(byte_tokenizer)
