"""Loads a run's tokenizer, and gives generation the ids that agree with training."""

import copy
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from crosstune.config.schema import Options, option, options
from crosstune.data.chat.template import ChatTemplate
from crosstune.data.chat.turns import find_turn_markers
from crosstune.data.examples import Chat
from crosstune.data.tokens import vocabulary
from crosstune.data.tokens.tokenised import find_affixes, reset_backend, tokenise
from crosstune.decoding import decode_text, first_surrogate
from crosstune.errors import UserError

logger = logging.getLogger(__name__)

_CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")
# Han, kana and full-width punctuation: the scripts that are written without spaces.
_UNSPACED = "\u2e80-\u312f\u3190-\u9fff\ue000-\ufaff\ufe30-\ufe4f\uff00-\uff9f\U00020000-\U0003ffff"
_INSERTED_SPACE = re.compile(f"(?<=[{_UNSPACED}]) +| +(?=[{_UNSPACED}])")


@options
class TokenizerOptions(Options):
    """Tokenizer"""

    tokenizer: Any = option(default=None, help="A name, a folder or a `vocab.txt`. Default: the model's.")
    chat_template: str | None = option(
        default=None, help="Jinja text, a file that holds it, or `chatml`. Default: the tokenizer's."
    )
    special_tokens: Mapping[str, str | tuple[str, ...]] | None = option(
        default=None,
        help='Role -> text, such as `eos_token: "</s>"`, and a list for `additional_special_tokens`.',
    )
    added_tokens: tuple[str, ...] = option(default=(), help="Further tokens to add to the vocabulary.")
    add_missing_characters: bool = option(
        default=False, help="Add a token for each character of `dataset` that the vocabulary lacks."
    )


def load_tokenizer(
    options: TokenizerOptions,
    default: str | None,
    *,
    trust_remote_code: bool = False,
    texts: Callable[[], Iterable[str]] | None = None,
) -> Any:
    """The tokenizer that `options` describe, or else that of `default`, the model's name or folder.

    `texts` gives the training text, and is called only for `add_missing_characters`.
    """
    roles, special = vocabulary.read_roles(options.special_tokens or {})
    given = default if options.tokenizer is None else options.tokenizer
    if given is None:
        raise UserError("There is no tokenizer. Set `tokenizer` to a name, a folder or a `vocab.txt`.")
    if isinstance(given, str | os.PathLike):
        tokenizer = _load(os.fspath(given), roles, trust_remote_code)
    else:
        tokenizer = copy.deepcopy(getattr(given, "tokenizer", given))
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise UserError(f"`tokenizer` must be a transformers tokenizer, not {type(given).__name__}.")
        tokenizer.chat_template = tokenizer.chat_template or getattr(given, "chat_template", None)
    reset_backend(tokenizer)

    if roles:
        vocabulary.set_special_tokens(tokenizer, roles)
    if special:
        vocabulary.add_tokens(tokenizer, special, special=True)
    if options.added_tokens:
        vocabulary.add_tokens(tokenizer, options.added_tokens, special=False)
    if options.chat_template is not None:
        _set_chat_template(tokenizer, options.chat_template)
    if options.add_missing_characters and texts is not None:
        vocabulary.add_missing_characters(tokenizer, texts())
    if tokenizer.pad_token is None and tokenizer.eos_token is not None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def end_of_turn_ids(tokenizer: Any, template_kwargs: Mapping[str, Any] | None = None) -> list[int]:
    """The tokens with which the template ends the assistant's turn, and so on which generation must stop."""
    try:
        stops = find_turn_markers(ChatTemplate(tokenizer, template_kwargs)).stops
    except UserError:
        return []  # No template, or one that no chat could have been trained with.
    return [tokens.ids[0] for tokens in tokenise(tokenizer, list(stops)) if len(tokens.ids) == 1]


def prompt_ids(
    tokenizer: Any,
    prompt: str | Chat,
    *,
    template_kwargs: Mapping[str, Any] | None = None,
    add_special_tokens: bool = True,
    expand: Callable[[str], str] = str,
) -> list[int]:
    """The ids to generate from. They start as training's did, and nothing closes them."""
    if isinstance(prompt, Chat):
        template = ChatTemplate(tokenizer, template_kwargs)
        text = template.render(prompt, prompt=True) + find_turn_markers(template).missing_prompt
    else:
        text = prompt
    if first_surrogate(text) is not None:
        raise UserError("This is not UTF-8 text. Give it as UTF-8.")
    ids = tokenise(tokenizer, [expand(text)])[0].ids
    return (
        find_affixes(tokenizer).opened(ids) + ids if add_special_tokens and isinstance(prompt, str) else ids
    )


def decode(tokenizer: Any, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
    """The text of `ids`, without the spaces that a WordPiece tokenizer puts between Chinese characters."""
    text: str = tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens)
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    return _INSERTED_SPACE.sub("", text) if type(decoder).__name__ == "WordPiece" else text


def _load(name: str, roles: Mapping[str, str], trust_remote_code: bool) -> Any:
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    path = Path(name).expanduser()
    if path.is_dir() and not any(path.glob("tokenizer*")) and (path / "vocab.txt").is_file():
        path /= "vocab.txt"
    if path.is_file() and path.suffix.lower() == ".txt":
        return vocabulary.from_vocab_file(path, roles)
    way_out = "Set `tokenizer` to a hub name, a folder with a saved tokenizer, or a `vocab.txt`."
    if not path.exists() and (path.suffix.lower() in (".txt", ".json") or name.startswith((".", "/", "~"))):
        raise UserError(f"The tokenizer {name!r} does not exist. {way_out}")
    try:
        if path.is_file():
            return PreTrainedTokenizerFast(
                tokenizer_object=Tokenizer.from_str(decode_text(path.read_bytes(), path))
            )
        tokenizer = AutoTokenizer.from_pretrained(
            str(path) if path.is_dir() else name, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # The tokenizers library raises bare `Exception`s.
        cause = str(error).strip().partition("\n")[0].removesuffix(".")
        raise UserError(f"No tokenizer could be loaded from {name!r}: {cause}. {way_out}") from error
    # Given a config and no tokenizer files, transformers builds a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{name!r} holds no tokenizer files. {way_out}")
    return tokenizer


def _set_chat_template(tokenizer: Any, given: str) -> None:
    own = tokenizer.chat_template
    if "{{" in given or "{%" in given:
        tokenizer.chat_template = given
    elif isinstance(own, dict) and given in own:
        tokenizer.chat_template = own[given]
    elif given == "chatml":
        _use_chatml(tokenizer)
    elif (path := Path(given).expanduser()).is_file():
        tokenizer.chat_template = _read_template(path)
    else:
        names = ", ".join(["chatml", *(own if isinstance(own, dict) else ())])
        raise UserError(f"`chat_template` must be Jinja text, a file or a name ({names}), not {given!r}.")
    ChatTemplate(tokenizer).check_syntax()


def _read_template(path: Path) -> str:
    text = decode_text(path.read_bytes(), path)
    template = _template_in_json(text, path) if path.suffix.lower() == ".json" else text
    if "{{" not in template and "{%" not in template:
        raise UserError(f"`chat_template` names {path}, which holds no Jinja.")
    return template


def _template_in_json(text: str, path: Path) -> str:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise UserError(f"`chat_template` names {path}, which is not valid JSON: {error}.") from error
    template = fields.get("chat_template") if isinstance(fields, dict) else None
    if not isinstance(template, str):
        raise UserError(f"{path} must be a JSON object whose `chat_template` is Jinja text.")
    return template


def _use_chatml(tokenizer: Any) -> None:
    source = Path(__file__).with_name("chatml.jinja").read_text(encoding="utf-8")
    wants_bos = find_affixes(tokenizer).opening == [tokenizer.bos_token_id]
    tokenizer.chat_template = "{{- bos_token -}}\n" + source if wants_bos else source
    if missing := [marker for marker in _CHATML_MARKERS if marker not in tokenizer.get_added_vocab()]:
        tokenizer.add_tokens(missing, special_tokens=True)
        logger.info(
            "Added %s to the tokenizer for `chat_template: chatml`. The model learns them from scratch.",
            " and ".join(missing),
        )
