"""Messages, tools and images in the forms of OpenAI, Anthropic and public data sets, put into OpenAI's."""

import base64
import json
import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from autotune.errors import InputError
from autotune.spec.traffic.values import nested
from autotune.spec.workload import Json, Message, Picture

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
    "developer": "system",
}
_TEXTS = ("text", "input_text", "output_text", "refusal")
_IMAGES = ("image_url", "input_image", "image")
_PLACEHOLDER = re.compile(r"<image(?: \d+)?>")

Part = str | Picture


class ChatReader:
    """Reads the messages of one record. `left_out` is told of what cannot be sent."""

    def __init__(self, folder: Path, left_out: set[str]) -> None:
        self._folder, self._left_out = folder, left_out

    def messages(self, items: Any) -> list[Message]:
        if not isinstance(items := nested(items), list):
            raise InputError("messages must be a list. If they are in another column, name it with --columns.")
        messages: list[Message] = []
        for place, item in enumerate(items):
            if isinstance(item, str):
                messages.append(Message("assistant" if place % 2 else "user", (item,)))
                continue
            for message in self._message(item):
                # The Responses API lists each call of one answer as an item.
                is_call = isinstance(item, dict) and item.get("type") == "function_call"
                if is_call and messages and messages[-1].role == "assistant":
                    calls = messages[-1].details.get("tool_calls", []) + message.details["tool_calls"]
                    messages[-1] = replace(messages[-1], details=messages[-1].details | {"tool_calls": calls})
                else:
                    messages.append(message)
        return messages

    def parts(self, content: Any) -> tuple[Part, ...]:
        if isinstance(content, str):
            return (content,)
        if isinstance(content, list):
            return tuple(part for item in content for part in self._part(item))
        if isinstance(content, dict) and content.keys() & {"type", "text"}:
            return self._part(content)
        return () if content is None else (_as_json(content),)

    def pictures(self, images: Any) -> list[Picture]:
        return [self._picture(image) for image in _listed(nested(images)) if image]

    def tools(self, tools: Any) -> list[Json]:
        found = []
        for tool in _listed(nested(tools)):
            if isinstance(tool, dict) and isinstance(tool.get("function"), dict):
                found.append({"type": "function", "function": tool["function"]})
            elif isinstance(tool, dict) and tool.get("name") and tool.get("type") in (None, "function", "custom"):
                named = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
                function = {key: named[key] for key in ("name", "description", "parameters") if key in named}
                found.append({"type": "function", "function": function})
            else:
                self._left_out.add("tools that are not functions")
        return found

    def answer(self, value: Any) -> str:
        """All that a model wrote: OpenAI's `choices` or `output`, Anthropic's `content`, or one message."""
        items = _listed(value)
        if isinstance(first := items[0], dict) and "type" not in first and "role" not in first:
            items = _listed(first.get("message") or first.get("text") or "")
        if not any(isinstance(item, dict) and ("role" in item or "call_id" in item) for item in items):
            items = [{"role": "assistant", "content": items}]
        return written(self.messages(items))

    def _message(self, item: Any) -> list[Message]:
        match item:  # Nearly all are of this form.
            case {"role": "user" | "assistant" | "system" as role, "content": str(text)} if len(item) == 2:
                return [Message(role, (text,))]
        if isinstance(item, list) and len(item) == 2:
            return [Message("user", self.parts(item[0])), Message("assistant", self.parts(item[1]))]
        given = {_lower(key): value for key, value in item.items() if value is not None} if type(item) is dict else {}
        role = str(given.get("role") or given.get("from") or "").strip().lower()
        content = next((given[key] for key in ("content", "value", "text", "parts", "prompt") if key in given), None)
        if not role:
            return self._without_role(given)
        if role == "function_call":
            calls = [_call(call) for call in _listed(nested(content))]
            return [Message("assistant", (), {"tool_calls": calls})]
        details = {key: str(given[key]) for key in ("tool_call_id", "name") if given.get(key)}
        reasoning = given.get("reasoning_content") or given.get("reasoning")
        calls = [_call(call) for call in _listed(nested(given.get("tool_calls") or given.get("function_call") or []))]
        results, rest = [], []
        for block in content if isinstance(content, list) else ():
            kind = block.get("type") if isinstance(block, dict) else None
            if kind == "tool_result":
                results.append(_result(block.get("tool_use_id"), self.parts(block.get("content"))))
            elif kind == "tool_use":
                calls.append(_call(block))
            elif kind == "thinking":
                reasoning = block.get("thinking")
            else:
                rest.append(block)
        parts = self.parts(rest if isinstance(content, list) else content)
        parts = (*self.pictures(given["images"]), *parts) if "images" in given else parts
        if "audio" in given:
            self._left_out.add("audio")
        extra: Json = {"tool_calls": calls, "reasoning_content": reasoning and str(reasoning)}
        message = Message(_ROLES.get(role, role), parts, details | {key: extra[key] for key in extra if extra[key]})
        return results if results and not parts else [*results, message]

    def _without_role(self, given: Json) -> list[Message]:
        """An item of the Responses API, or a question and its answer under their speakers' names."""
        kind = given.get("type")
        if kind == "function_call":
            return [Message("assistant", (), {"tool_calls": [_call(given)]})]
        if kind == "function_call_output":
            return [_result(given.get("call_id"), self.parts(given.get("output")))]
        if isinstance(kind, str) and (kind in ("reasoning", "item_reference") or kind.endswith(("_call", "_output"))):
            self._left_out.add(f"{kind} items")
            return []
        spoken = [(_ROLES.get(key, key), value) for key, value in given.items()]
        messages = [Message(role, self.parts(said)) for role, said in spoken if role in ("system", "user", "assistant")]
        if not messages:
            raise InputError('a message needs a role, as in {"role": "user", "content": "..."}.')
        return messages

    def _part(self, part: Any) -> tuple[Part, ...]:
        if not isinstance(part, dict):
            return () if part is None else (str(part),)
        kind = part.get("type") or next((key for key, value in part.items() if value is not None), "text")
        if kind in _IMAGES:
            source = next((part[key] for key in ("image_url", "image", "source", "url", "path") if part.get(key)), None)
            if source is None and part.get("file_id"):
                self._left_out.add("images that have only a file_id")
                return ()
            # Without a source, it marks the place of one of the record's images.
            return (self._picture(source),) if source else ("<image>",)
        if kind in _TEXTS or part.get("text"):
            return (str(part.get("text") or part.get("refusal") or ""),)
        self._left_out.add(str(kind).removeprefix("input_").removesuffix("_url"))
        return ()

    def _picture(self, source: Any) -> Picture:
        if isinstance(source, dict):
            if source.get("type") == "base64":
                return Picture(f"data:{source.get('media_type') or 'image/png'};base64,{source.get('data')}")
            source = next((source[key] for key in ("bytes", "url", "path") if source.get(key)), None)
        if isinstance(source, bytes):
            kind = "jpeg" if source.startswith(b"\xff\xd8") else "png"
            return Picture(f"data:image/{kind};base64,{base64.b64encode(source).decode()}")
        if not isinstance(source, str):
            raise InputError("an image must be a data URL or a file's path. --columns images=none ignores the column.")
        source = source.strip()
        if source[:5].lower() != "data:":
            return _file(self._folder, source)
        if not re.match(r"(?i)data:[^,]{0,99};base64,.", source):
            raise InputError(f"{source[:40]!r} holds no image. Write it as data:image/png;base64,iVBOR...")
        return Picture(source)


def with_pictures(messages: list[Message], pictures: list[Picture]) -> list[Message]:
    """Each takes the place of an <image> in the text. The others go before the first question."""
    waiting, placed = list(pictures), []
    for message in messages:
        parts: list[Part] = []
        for part in message.parts or ():
            if isinstance(part, Picture) or not waiting or message.role == "assistant":
                parts.append(part)
                continue
            first, *pieces = _PLACEHOLDER.split(part, len(waiting))
            parts += [first, *(each for piece in pieces for each in (waiting.pop(0), piece))]
        placed.append(replace(message, parts=tuple(filter(None, parts))) if parts else message)
    asked = next((place for place, message in enumerate(placed) if message.role == "user"), None)
    if waiting and asked is None:
        return [*placed, Message("user", tuple(waiting))]
    if waiting and asked is not None:
        placed[asked] = replace(placed[asked], parts=(*waiting, *(placed[asked].parts or ())))
    return placed


def written(answers: list[Message]) -> str:
    """With their reasoning and their calls, which a model generates too."""
    pieces = []
    for answer in answers:
        functions = (call["function"] for call in answer.details.get("tool_calls", ()))
        calls = (f'{{"name": "{each["name"]}", "arguments": {each["arguments"]}}}' for each in functions)
        pieces += [answer.details.get("reasoning_content"), answer.text, *calls]
    return "\n".join(filter(None, pieces))


def _call(call: Any) -> Json:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise InputError('a tool call must be an object, as in {"name": "f", "arguments": "{}"}.')
    arguments = function.get("arguments") or function.get("input") or {}
    return {
        "id": str(call.get("call_id") or call.get("id") or "call"),
        "type": "function",
        "function": {"name": str(function.get("name") or ""), "arguments": _as_json(arguments)},
    }


def _result(call_id: object, parts: tuple[Part, ...]) -> Message:
    return Message("tool", parts, {"tool_call_id": str(call_id)} if call_id else {})


def _as_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@lru_cache(maxsize=256)
def _lower(key: str) -> str:
    return key.strip().lower()


def _file(folder: Path, name: str) -> Picture:
    if name.lower().startswith("file://"):
        name = unquote(urlsplit(name).path)
    elif remote := re.match(r"([a-zA-Z][\w+.-]+)://", name):
        raise InputError(
            f"an image is at an {remote[1]} address, and nothing that a workload file names is fetched. "
            "Download it and give its path, or give a data URL."
        )
    try:
        if (path := folder / Path(name).expanduser()).is_file():
            return Picture(str(path.resolve()))
    except (OSError, RuntimeError):
        pass
    raise InputError(
        f"the image {name[:200]!r} is no file. Give a data URL, or a path from the workload file's folder."
    )
