"""One request of the client, before an engine's adapter puts it into that engine's dialect."""

from dataclasses import dataclass, field

from autotune.spec.workload import Json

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
class ClientRequest:
    """Streamed. Unless its settings say otherwise it is greedy, and for exactly `output_tokens`."""

    prompt: list[int]
    output_tokens: int
    # A LoRA adapter that the server has, in place of the model itself.
    adapter: str | None = None
    settings: Json = field(default_factory=dict)
    # The answer's token ids are needed for the conversation's next turn.
    wants_ids: bool = False

    @property
    def may_end_early(self) -> bool:
        """A grammar allows nothing after its end."""
        return "response_format" in self.settings
