"""Both tools name chat templates of their own. Here a template is the tokenizer's, `chatml` or Jinja text."""

from crosstune_recipes.conversion import Conversion

_LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ CONTENT }}"
    "<|eot_id|>{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>"
    "{{ '\n\n' }}{% endif %}"
)


def use_template(result: Conversion, name: str | None, *, trims: bool = False) -> None:
    """`trims` says whether the tool's `llama3` strips the space around a message."""
    if name is None:
        return
    if name == "llama3":
        # Llama 3's base models have no template, and from 3.1 on the others' adds a dated system prompt.
        result.put(chat_template=_LLAMA3.replace("CONTENT", "m.content | trim" if trims else "m.content"))
        result.differs(
            "`chat_template` is saved with the model, and has no tools. Remove it to use the model's own."
        )
    elif name == "chatml":
        result.put(chat_template="chatml")
        result.differs(
            "crosstune's `chatml` starts with BOS if the tokenizer adds one, and has its own tool syntax."
        )
    else:
        result.differs(
            f"The tokenizer's own chat template is used, not {result.tool}'s `{name}`. A default system "
            "prompt, reasoning or tool calls may be written otherwise: look with `crosstune inspect`. If the "
            "tokenizer has none, set `chat_template`."
        )
