"""A model's config.json, under whichever names its family uses."""

from typing import Any

Settings = dict[str, Any]

_TIED: Settings = {"tie_word_embeddings": True}
# A config.json leaves out what equals its family's default in transformers.
_FAMILY_DEFAULTS: dict[str, Settings] = {
    "gemma": _TIED,
    "gemma2": _TIED | {"sliding_window_pattern": 2},
    "gemma3": _TIED
    | {"sliding_window_pattern": 6, "vocab_size": 262208, "head_dim": 256}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072},
    "cohere": _TIED,
    "cohere2": _TIED | {"sliding_window_pattern": 4},
    "llama4": {"sliding_window_pattern": 4, "n_shared_experts": 1},
    "gpt2": _TIED,
    "opt": _TIED,
    "deepseek_v2": {"num_hidden_layers": 30, "num_attention_heads": 32, "kv_lora_rank": 512, "q_lora_rank": 1536},
}


class ModelConfig:
    """The language model's settings. A size that is missing gets a usual value, and `complete` is then false."""

    def __init__(self, settings: Settings) -> None:
        nested = map(settings.get, ("text_config", "language_config", "llm_config", "transformer_layer_config"))
        text = next((inner for inner in nested if isinstance(inner, dict)), settings)
        self.family = str(text.get("model_type") or settings.get("model_type")).removesuffix("_text")
        self.values = _FAMILY_DEFAULTS.get(self.family, {}) | settings | text
        hidden = self.number("hidden_size", "n_embd", "d_model")
        layers = self.number("num_hidden_layers", "n_layer", "num_layers", "n_layers") or len(
            self.listed("layers_block_type")
        )
        heads = self.number("num_attention_heads", "n_head", "n_heads")
        vocabulary = self.number("vocab_size", "padded_vocab_size")
        self.complete = all((hidden, layers, heads, vocabulary))
        self.hidden, self.layers = hidden or 4096, min(layers, 1000) or 32
        self.heads, self.vocabulary = heads or 32, vocabulary or 32000
        self.head_dim = self.number("head_dim", "v_head_dim", "attention_head_dim") or max(self.hidden // self.heads, 1)

    def number(self, *names: str) -> int:
        """The first of these that is a positive whole number, else 0."""
        found = (self.values.get(name) for name in names)
        return next((value for value in found if type(value) is int and value > 0), 0)

    def listed(self, *names: str) -> list[Any]:
        return next((value for value in map(self.values.get, names) if isinstance(value, list)), [])

    def section(self, name: str) -> Settings:
        return value if isinstance(value := self.values.get(name), dict) else {}
