"""OpenAI's completions and chat completions, as JSON values. The server and batch jobs share this.

`parse_request` checks a body. A `Completion` lists the engine's requests for it, and then makes its response.
"""

from manylora.frontend.openai.completion import Completion
from manylora.frontend.openai.errors import error_body, status_of
from manylora.frontend.openai.request import CompletionRequest, parse_request

__all__ = ["Completion", "CompletionRequest", "error_body", "parse_request", "status_of"]
