"""Writes one GGUF file, and a Modelfile with which Ollama prompts and stops as crosstune does."""

import json
import logging
import re
import shlex
from pathlib import Path
from typing import Any

from crosstune import ExportedModel, UserError
from crosstune_gguf.converter import OUTTYPES, convert, find_converter
from crosstune_gguf.template import Frame, Messages, find_frame

logger = logging.getLogger("crosstune.gguf")

MODELFILE = "Modelfile"
_EXCHANGE = [{"role": role, "content": "..."} for role in ("user", "assistant", "user")]


class GGUFExporter:
    """`converter` is llama.cpp's convert_hf_to_gguf.py or its folder, if that is not on the PATH."""

    dtypes = tuple(OUTTYPES)

    def __init__(self, converter: str | None = None) -> None:
        self.script = find_converter(converter)

    def write(self, model: ExportedModel, folder: Path) -> str:
        _check(model)
        name, outtype = (
            re.sub(r"[^a-z0-9_.]+", "-", model.name.lower()).strip("-.") or "model",
            OUTTYPES[model.dtype],
        )
        file, stops = f"{name}-{outtype}.gguf", _stops(model)
        lines = [f"FROM ./{file}"]
        if not model.tokenizer.chat_template:
            lines.append('TEMPLATE """{{ .Prompt }}"""')
        elif frame := _frame(model, _fit_special_tokens(model, stops)):
            lines.append(f'TEMPLATE """{frame.in_go()}"""')
        lines += [f'PARAMETER stop "{stop}"' for stop in stops]

        logger.info("Converting with %s.", self.script)
        convert(self.script, model.folder, folder / file, name=name, outtype=outtype)
        (folder / MODELFILE).write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")
        return _usage(model, name, file)


def _check(model: ExportedModel) -> None:
    config = _read(model, "config.json")
    if any(name.endswith("Classification") for name in config.get("architectures") or ()):
        raise UserError("GGUF is exported for language models, and this is a classifier. Remove `--format`.")
    if model.tokenizer is None:
        raise UserError("A GGUF file holds its tokenizer, and this model has none. Save one in its folder.")
    if "vision_config" in config:
        logger.warning("Only the language model is exported, so the result reads no images.")


def _stops(model: ExportedModel) -> list[str]:
    """crosstune lists every token that ends a turn in the generation config."""
    listed = _read(model, "generation_config.json").get("eos_token_id")
    ids = [*(listed if isinstance(listed, list) else [listed]), model.tokenizer.eos_token_id]
    return list(dict.fromkeys(model.tokenizer.convert_ids_to_tokens(i) for i in ids if i is not None))


def _fit_special_tokens(model: ExportedModel, stops: list[str]) -> str:
    """Have llama.cpp start and end a chat as training did. Gives the BOS, if llama.cpp will add one.

    It adds the BOS to chats too, and stops on one EOS and a few well-known tokens.
    """
    fields, text = _read(model, "tokenizer_config.json"), model.prompt(_EXCHANGE)
    bos = model.tokenizer.bos_token or ""
    fields["add_bos_token"] = bool(bos and fields.get("add_bos_token") and text.startswith(bos))
    after_reply = text.rpartition("...")[0].rpartition("...")[2]
    if enders := [stop for stop in stops if stop in after_reply]:
        fields["eos_token"] = min(enders, key=after_reply.index)
    (model.folder / "tokenizer_config.json").write_text(json.dumps(fields), encoding="utf-8")
    return bos if fields["add_bos_token"] else ""


def _frame(model: ExportedModel, added_bos: str) -> Frame | None:
    def prompt(messages: Messages) -> str:
        return model.prompt(messages).removeprefix(added_bos)

    if (frame := find_frame(prompt)) is None:
        logger.warning(
            "The chat template treats a turn by its place in the chat, so the Modelfile has no TEMPLATE. "
            "llama.cpp uses the template in the GGUF file. Check what Ollama chooses, with `ollama show "
            "--template`."
        )
    return frame


def _usage(model: ExportedModel, name: str, file: str) -> str:
    serve = ["llama-server", "--model", file]
    if model.tokenizer.chat_template:
        serve.append("--jinja")
        if model.template_kwargs:
            serve += ["--chat-template-kwargs", json.dumps(model.template_kwargs)]
    return (
        f"In this folder, with llama.cpp:\n\n```sh\n{shlex.join(serve)}\n```\n\n"
        f"Or with Ollama:\n\n```sh\nollama create {name} --file {MODELFILE}\nollama run {name}\n```\n"
    )


def _read(model: ExportedModel, name: str) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if (file := model.folder / name).is_file() else {}
