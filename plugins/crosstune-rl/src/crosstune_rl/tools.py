"""The user's tools and environments. The model only chooses among these functions, and their arguments."""

import asyncio
import copy
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import cache
from typing import Any

import attrs

from crosstune import Chat, RowError, UserError, import_object

Tool = Callable[..., Any]
_STARTING = threading.Lock()


def function_of(spec: Any, key: str) -> Tool:
    found: Tool = import_object(spec) if isinstance(spec, str) else spec
    if not callable(found):
        raise UserError(f"`{key}` takes functions, or `file.py:function`, and not {found!r}.")
    return found


def finished(result: Any) -> Any:
    """What a function gave, once it is there if the function is async."""

    async def awaited() -> Any:
        return await result

    if not inspect.isawaitable(result):
        return result
    with _STARTING:
        running = asyncio.run_coroutine_threadsafe(awaited(), _loop())
    return running.result()


@attrs.define(eq=False)
class Session:
    """One rollout's tools, and what they have answered."""

    tools: dict[str, Tool]
    timeout: float
    environment: Any = None
    results: list[list[dict[str, str]]] = attrs.Factory(list)
    """The messages that answer each turn."""
    failures: int = 0
    busy: bool = False
    """A call has outlasted its time, and may still be running."""

    def answer(self, calls: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
        texts = [(call["function"]["name"], self._result(**call["function"])) for call in calls]
        self.results.append([{"role": "tool", "name": name, "content": text} for name, text in texts])
        return self.results[-1]

    def _result(self, name: str, arguments: Mapping[str, Any]) -> str:
        outcome: Future[str] = Future()

        def call() -> None:
            try:
                if name not in self.tools:
                    raise LookupError(f"Tool {name} not found.")
                outcome.set_result(str(finished(self.tools[name](**copy.deepcopy(dict(arguments))))))
            except BaseException as error:
                outcome.set_exception(error)

        # A thread can't be stopped. As a daemon, at least it doesn't keep the process from ending.
        threading.Thread(target=call, name="crosstune-tool", daemon=True).start()
        in_time = bool(wait([outcome], self.timeout).done)
        if in_time and outcome.exception() is None:
            return outcome.result()
        self.failures, self.busy = self.failures + 1, self.busy or not in_time
        cause = str(outcome.exception()) if in_time else f"No answer in {self.timeout:g} seconds."
        return str({"error": cause})


class Toolbox:
    """A config's `tools` and `environment_factory`. Environments are kept, and reset for each rollout."""

    def __init__(self, config: Any) -> None:
        given, self._timeout = config.environment_factory, config.tool_timeout
        named = given if isinstance(given, Mapping) else {"": given} if given else {}
        self._functions = [function_of(each, "tools") for each in config.tools or ()]
        self._factories = {name: function_of(each, "environment_factory") for name, each in named.items()}
        self._idle = {name: [factory()] for name, factory in self._factories.items()}
        examples = {name: pool[0] for name, pool in self._idle.items()}
        if lacking := [each for each in examples.values() if not callable(getattr(each, "reset", None))]:
            raise UserError(f"The environment {type(lacking[0]).__name__} needs a method `reset(**row)`.")
        self.has_environments = bool(examples)
        self.schemas = {
            name: list(map(_schema, self._tools(examples.get(name)).values())) for name in examples or [""]
        }
        kinds = dict.fromkeys(type(each) for each in examples.values() if hasattr(each, "get_reward"))
        self.rewards = list(map(_own_reward, kinds))

    def shown(self, prompt: Any, row: Mapping[str, Any]) -> Any:
        """The prompt with our tools, in place of any of the row's that have their names."""
        if not (ours := self.schemas[self._name(row)]) and not self.has_environments:
            return prompt
        if not isinstance(prompt, Chat):
            raise RowError("Tools and environments need a chat. Give `prompt` as a list of messages.")
        by_name = {tool.get("function", tool).get("name"): tool for tool in [*(prompt.tools or ()), *ours]}
        return attrs.evolve(prompt, tools=list(by_name.values()) or None)

    def open(self, row: Mapping[str, Any]) -> tuple[Session, str | None]:
        """A session for one rollout, and what its environment adds to the prompt."""
        if not self.has_environments:
            return Session(self._tools(None), self._timeout), None
        name = self._name(row)
        environment = self._idle[name].pop() if self._idle[name] else self._factories[name]()
        columns = {key: copy.deepcopy(row[key]) for key in row if not name or key != "environment"}
        if not isinstance(observation := finished(environment.reset(**columns)), str | None):
            raise UserError(f"An environment's `reset` must give a text or None, not {observation!r}.")
        return Session(self._tools(environment), self._timeout, environment), observation

    def close(self, sessions: Sequence[Session], rows: Sequence[Mapping[str, Any]]) -> None:
        for session, row in zip(sessions, rows, strict=False):
            if self.has_environments and not session.busy:
                self._idle[self._name(row)].append(session.environment)

    def _name(self, row: Mapping[str, Any]) -> str:
        if (name := "" if "" in self.schemas else str(row.get("environment"))) not in self.schemas:
            raise RowError(f"Its `environment` is {name}, which is none of {list(self.schemas)}.")
        return name

    def _tools(self, environment: Any) -> dict[str, Tool]:
        names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        methods = [getattr(environment, n) for n in names if n[0] != "_" and n not in ("reset", "get_reward")]
        tools = {getattr(tool, "__name__", ""): tool for tool in [*self._functions, *methods]}
        if len(tools) < len(self._functions) + len(methods):
            raise UserError("Two tools have the same name, which is all that a call gives. Rename one.")
        return tools


def _schema(tool: Tool) -> Any:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:
        raise UserError(
            f"The tool {tool!r} can't be described to the model: {error}. It must be a function with type "
            "hints, and a docstring with an `Args:` section."
        ) from error


def _own_reward(kind: Any) -> Tool:
    def reward(environments: Sequence[Any]) -> list[Any]:
        return [finished(each.get_reward()) if type(each) is kind else None for each in environments]

    reward.__name__ = kind.__name__
    return reward


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since an async client stays bound to its first."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="crosstune-tools", daemon=True).start()
    return loop
