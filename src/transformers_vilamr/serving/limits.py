"""How much a server takes from its clients."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    requests: int = 128  # That are being read, are waiting or are running.
    body_bytes: int = 32_000_000
    body_seconds: float = 60
    media: int = 32
    # A small file can unpack to any size. These two count all of a request's media together.
    pixels: int = 64_000_000
    audio_seconds: int = 600
    new_tokens: int = 4096  # Of a description, and of a reply.
    context_tokens: int = 32_768  # Of a prompt with its reply, unless the model reads fewer.
    cache_bytes: float = 1e9  # For the KV cache of the images that were asked about last.
