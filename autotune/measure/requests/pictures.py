"""The pictures of requests. Each is stamped, so that an engine's cache knows it only where production's would."""

import base64
import io
import zlib
from dataclasses import replace
from functools import lru_cache

import numpy as np
from PIL import Image

from autotune.errors import InputError
from autotune.spec.client_request import Chat
from autotune.spec.workload import Picture

# Some engines know a picture by its pixels after they have shrunk it, and the stamp must outlast that.
_STAMP_SHARE, _STAMP_CELLS = 1 / 16, 4
_GRAIN = 6  # Makes a generated picture about as hard to decode as a photograph.
_JPEG_QUALITY = 85
# Only for the roofline's first guess: each family has a rule of its own, and this one is Qwen2-VL's.
_PIXELS_PER_TOKEN, _MOST_TOKENS = 28**2, 4096


def with_size(picture: Picture, size: tuple[int, int] | None) -> Picture:
    """With the size at which it is sent: this one, or else its own. Refuses what is no picture."""
    if picture.size:
        return picture
    try:
        with _open(picture.source) as image:
            return replace(picture, size=size or image.size)
    except (OSError, ValueError, Image.DecompressionBombError):
        name = "A data URL" if picture.source.startswith("data:") else picture.source
        raise InputError(f"{name} holds no picture that can be read. Use PNG, JPEG, WebP or GIF.") from None


def guessed_tokens(picture: Picture) -> float:
    width, height = picture.size or (0, 0)
    return min(width * height / _PIXELS_PER_TOKEN, _MOST_TOKENS)


def attached(chat: Chat, seed: tuple[int, ...]) -> Chat:
    """With each picture as a data URL. Under one seed the same picture is the same, and under no other."""

    def part(each: str | Picture) -> str | Picture:
        return each if isinstance(each, str) else Picture(_data_url(each, seed))

    return replace(chat, messages=tuple(replace(m, parts=tuple(map(part, m.parts or ()))) for m in chat.messages))


@lru_cache(64)
def _data_url(picture: Picture, seed: tuple[int, ...]) -> str:
    assert picture.size, "a workload's pictures have their sizes"
    if picture.is_generated:
        image, kind = _scene(picture.size).copy(), "JPEG"
    else:
        with _open(picture.source) as original:
            image, kind = original.convert("RGB").resize(picture.size), original.format or ""
    kind = "JPEG" if kind in ("JPEG", "MPO") else "WEBP" if kind == "WEBP" else "PNG"
    rng = np.random.default_rng([*seed, zlib.crc32(picture.source.encode(errors="replace"))])
    side = max(round(min(picture.size) * _STAMP_SHARE), _STAMP_CELLS)
    image.paste(_cells(rng, _STAMP_CELLS).resize((side, side), Image.Resampling.NEAREST))
    image.save(encoded := io.BytesIO(), kind, quality=_JPEG_QUALITY, compress_level=1, method=0)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(encoded.getbuffer()).decode()}"


@lru_cache(1)
def _scene(size: tuple[int, int]) -> Image.Image:
    rng = np.random.default_rng(0)
    smooth = np.asarray(_cells(rng, 12).resize(size, Image.Resampling.BICUBIC), dtype=np.int16)
    grain = rng.integers(-_GRAIN, _GRAIN + 1, smooth.shape, dtype=np.int16)
    return Image.fromarray(np.clip(smooth + grain, 0, 255).astype(np.uint8))


def _cells(rng: np.random.Generator, count: int) -> Image.Image:
    return Image.fromarray(rng.integers(256, size=(count, count, 3), dtype=np.uint8))


def _open(source: str) -> Image.Image:
    is_inline = source.startswith("data:")
    file = io.BytesIO(base64.b64decode(source.partition(",")[2])) if is_inline else source
    return Image.open(file, formats=("PNG", "JPEG", "WEBP", "GIF", "BMP"))
