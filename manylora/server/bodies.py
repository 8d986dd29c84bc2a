"""Reading a request's body, within limits of size and time."""

import asyncio
import time
from collections.abc import AsyncIterator

from starlette.datastructures import Headers
from starlette.types import Receive

from manylora.frontend.openai.errors import Refusal

CLIENT_LEFT = 499  # as nginx logs it
SLOWEST_BYTES_PER_SECOND = 1024  # on average, after the first `timeout` seconds


async def body_parts(headers: Headers, receive: Receive, what: str, limit: int, timeout: float) -> AsyncIterator[bytes]:
    """Yields the body as it arrives. `what` is "body" or "upload", and `timeout` the longest silence."""
    announced, size, started = int(headers.get("content-length", 0)), 0, time.monotonic()
    while announced <= limit:
        ahead = size / SLOWEST_BYTES_PER_SECOND - (time.monotonic() - started)
        try:
            async with asyncio.timeout(timeout + min(ahead, 0)):
                message = await receive()
        except TimeoutError:
            raise Refusal(f"the {what} is truncated: nothing came after its first {size} bytes in time", 408) from None
        if message["type"] == "http.disconnect":
            raise Refusal(f"the client left after the first {size} bytes of its {what}", CLIENT_LEFT)
        if (size := size + len(part := message.get("body", b""))) > limit:
            break
        yield part
        if not message.get("more_body"):
            return
    raise Refusal(f"the {what} is over {limit} bytes; raise --max-{what}-bytes, or send less at once", 413)
