"""The prices of GPU-hours, as users write them. autotune knows none of its own."""

import math
import re

from autotune.errors import InputError

# One price for whatever card there is, or one for each card by its name.
Prices = float | dict[str, float]
_HOW = "Write the price of a GPU-hour, as in 2.5, or one for each card, as in H100=2.5,L40S=1."


def parse_prices(value: object) -> Prices:
    if isinstance(value, dict):
        pairs = [(str(card), price) for card, price in value.items()]
    else:
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        if not re.search("[=:]", text):
            return _price(text)
        clauses = [re.fullmatch(r"(.+)[=:](.*)", each.strip()) for each in re.split(r"[,;\n]", text) if each.strip()]
        if not all(clauses):
            raise InputError(f"gpu_price: {text[:80]!r} has a price without its card, or a card without one. {_HOW}")
        pairs = [(clause[1].strip(), clause[2]) for clause in clauses if clause]
    if len({card.casefold() for card, _ in pairs}) < len(pairs):
        raise InputError("gpu_price: a card is priced twice. Keep one of its prices.")
    return {card: _price(price) for card, price in pairs}


def _price(value: object) -> float:
    try:
        price = float(str(value).strip().strip("$\N{EURO SIGN}\N{POUND SIGN}"))
    except ValueError:
        price = math.nan
    if not 0 < price < math.inf:
        raise InputError(f"gpu_price: {str(value)[:80]!r} is not a positive price. {_HOW}")
    return price
