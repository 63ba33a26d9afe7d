"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import re
from pathlib import Path

from crosstune.errors import UserError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def download(source: str, patterns: list[str]) -> Path:
    """The folder `source`, or a folder with the hub model's files that match `patterns`."""
    if (path := Path(source)).is_dir():
        return path
    if not _HUB_NAME.fullmatch(source) or path.suffix == ".json":
        raise UserError(f"The model {source} does not exist. Give a folder, or a name on huggingface.co.")
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (errors.HfHubHTTPError, errors.HFValidationError, OSError) as error:
        raise UserError(
            f"The model {source} is not a folder here and could not be fetched from huggingface.co "
            f"({type(error).__name__}). Check the name, the connection and, for a gated model, `hf auth login`."
        ) from error
