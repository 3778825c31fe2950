"""One request of the client, before an engine's adapter puts it into that engine's dialect."""

from dataclasses import dataclass, field

from autotune.spec.workload import Json, Message, Picture

# The settings of a record that are sent on. All three engines know them by these names.
SETTINGS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "seed",
    "response_format",
)


@dataclass(frozen=True, slots=True)
class Chat:
    """Messages that the engine renders itself, since only it can turn their pictures into tokens."""

    messages: tuple[Message, ...]
    tools: tuple[Json, ...] = ()

    @property
    def pictures(self) -> list[Picture]:
        return [picture for message in self.messages for picture in message.pictures]

    def as_json(self) -> Json:
        def part(each: str | Picture) -> Json:
            if isinstance(each, str):
                return {"type": "text", "text": each}
            return {"type": "image_url", "image_url": {"url": each.source}}

        messages = [
            {"role": each.role, "content": list(map(part, each.parts or ())) if each.pictures else each.text}
            | each.details
            for each in self.messages
        ]
        return {"messages": messages} | ({"tools": list(self.tools)} if self.tools else {})


@dataclass(frozen=True, slots=True)
class Texts:
    """To be embedded; or with a query, ranked."""

    documents: tuple[str, ...]
    query: str | None = None


@dataclass(frozen=True, slots=True)
class ClientRequest:
    """For exactly `output_tokens`, sampled as its settings or else the server say. Each of `Texts` gives one."""

    prompt: list[int] | Chat | Texts
    output_tokens: int
    # A LoRA adapter that the server has, in place of the model itself.
    adapter: str | None = None
    settings: Json = field(default_factory=dict)
    # Whether the conversation's next turn will hold its answer.
    is_continued: bool = False

    @property
    def may_end_early(self) -> bool:
        """A grammar allows nothing after its end."""
        return "response_format" in self.settings
