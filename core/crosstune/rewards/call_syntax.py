"""The ways in which chat templates write a tool call, and how to read each back."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from crosstune.data.formats.tools import read_call
from crosstune.rewards.comparison import after_reasoning

Call = dict[str, Any]
"""`name` and `arguments`."""

_MALFORMED = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_NAME = r"(?P<name>[\w.-]+)"
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class _Untyped(str):
    """An argument between tags. Only the tool's schema can say whether `3` is a number or a text."""


@attrs.frozen
class Syntax:
    opening: str
    """A pattern for what starts a call, or a list of calls. It may capture the tool's `name`."""
    read: Callable[[str, str], list[Call]]
    """Takes that name, and the text up to the next opening."""

    def calls(self, reply: str, tools: Sequence[Any] | None = None) -> list[Call]:
        """The calls of a reply that still has its special tokens. None of them, if one is malformed."""
        text = after_reasoning(reply)
        openings = list(re.finditer(self.opening, text))
        ends = [*(opening.start() for opening in openings[1:]), len(text)]
        try:
            return [
                _typed(call, tools or ())
                for opening, end in zip(openings, ends, strict=False)
                for call in self.read(opening.groupdict().get("name", ""), text[opening.end() : end])
            ]
        except _MALFORMED:
            return []


def _leading_json(text: str) -> Any:
    value, end = json.JSONDecoder().raw_decode(text := text.lstrip())
    if not re.match(r"\s*(<|```|$)", text[end:]):
        raise ValueError("Only a closing marker may follow.")
    return value


def _json_calls(_: str, text: str) -> list[Call]:
    value = _leading_json(text)
    return [read_call(each, "")["function"] for each in (value if isinstance(value, list) else [value])]


def _unmarked_json_calls(_: str, text: str) -> list[Call]:
    """With no marker, a `name` alone is just data."""
    return _json_calls("", text) if re.search(r'"(arguments|parameters)"\s*:', text) else []


def _json_arguments(name: str, text: str) -> list[Call]:
    return _json_calls("", json.dumps({"name": name, "arguments": _leading_json(text)}))


def _gemma_arguments(name: str, text: str) -> list[Call]:
    """JSON, but with bare keys and a token for a quotation mark."""
    pieces = text.split('<|"|>')
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = (re.sub(r"([{,])\s*([^\s{}\[\],:\"]+):", r'\1"\2":', piece) for piece in pieces[::2])
    return _json_arguments(name, "".join(pieces))


def _tagged_arguments(argument: str, closing: str) -> Callable[[str, str], list[Call]]:
    def read(name: str, text: str) -> list[Call]:
        if not re.match(rf"\s*(?:{closing})", re.sub(argument, "", text, flags=re.DOTALL)):
            raise ValueError("A call holds its arguments and nothing else.")
        found = re.findall(argument, text, re.DOTALL)
        return [{"name": name, "arguments": {key: _Untyped(value) for key, value in found}}]

    return read


def _python_calls(_: str, text: str) -> list[Call]:
    """The text is parsed, and never run."""
    source = re.split(r"</function_calls>|<\|tool_call_end\|>|<\|eot", text)[0].strip()
    return list(_calls_in(ast.parse(source).body))


def _calls_in(nodes: Sequence[ast.AST]) -> Iterator[Call]:
    for node in nodes:
        match node:
            case ast.Expr(value):
                yield from _calls_in([value])
            case ast.List(items):
                yield from _calls_in(items)
            case ast.Call(function, [], keywords):
                arguments = {keyword.arg: _literal(keyword.value) for keyword in keywords}
                yield {"name": ast.unparse(function), "arguments": arguments}
            case _:
                raise ValueError("A call has only named arguments.")


class _WithJsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _literal(node: ast.AST) -> Any:
    return json.loads(json.dumps(ast.literal_eval(_WithJsonConstants().visit(node))))


def _typed(call: Call, tools: Sequence[Any]) -> Call:
    schemas = [tool.get("function", tool) for tool in tools if isinstance(tool, Mapping)]
    schema: Any = next((each for each in schemas if each.get("name") == call["name"]), {})
    properties = (schema.get("parameters") or {}).get("properties") or {}
    arguments = {
        key: _value(value, properties.get(key)) if isinstance(value, _Untyped) else value
        for key, value in call["arguments"].items()
    }
    return {"name": call["name"], "arguments": arguments}


def _value(text: str, schema: Any) -> Any:
    if isinstance(schema, Mapping) and "string" in (schema.get("type") or ()):
        return str(text)
    try:
        return _literal(ast.parse(text.strip(), mode="eval"))
    except _MALFORMED:
        return str(text)


MARKED = {
    "Hermes, Qwen": Syntax(r"<tool_call>", _json_calls),
    "a marker, then JSON": Syntax(
        r"\[TOOL_CALLS\]|<\|tool_call\|>|<\|content_invoke_tool_json\|>", _json_calls
    ),
    "Mistral": Syntax(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", _json_arguments),
    "gpt-oss": Syntax(rf"to=functions\.{_NAME}[^{{]*?<\|message\|>", _json_arguments),
    "DeepSeek V3": Syntax(rf"<｜tool▁sep｜>{_NAME}\s*```json", _json_arguments),
    "Gemma 4": Syntax(rf"<\|tool_call>call:{_NAME}", _gemma_arguments),
    "Qwen3-Coder": Syntax(
        rf"<function={_NAME}>",
        _tagged_arguments(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", "</function>"),
    ),
    "GLM": Syntax(
        rf"<tool_call>{_NAME}",
        _tagged_arguments(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", "</tool_call>"),
    ),
    "invoke": Syntax(
        rf'<[^<>]*invoke name="{_NAME}">',
        _tagged_arguments(r'<[^<>]*parameter name="([^"]+)"[^>]*>(.*?)</[^<>]*parameter>', "</[^<>]*invoke>"),
    ),
    "LFM2, Olmo 3": Syntax(r"<\|tool_call_start\|>|<function_calls>", _python_calls),
}
SYNTAXES = (*MARKED.values(), Syntax(r"\A(?:<\|python_tag\|>)?\s*(?=[{\[])", _unmarked_json_calls))
"""The last is Llama 3's."""


def calls_in_any_syntax(reply: str, tools: Sequence[Any] | None = None) -> list[Call]:
    return next(filter(None, (syntax.calls(reply, tools) for syntax in SYNTAXES)), [])


def opens_a_call(reply: str) -> bool:
    """Whether the reply tries to call a tool, however badly."""
    return any(re.search(syntax.opening, after_reasoning(reply)) for syntax in MARKED.values())
