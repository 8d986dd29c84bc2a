"""OpenAI's completions and chat completions, as JSON values. The server and batch jobs share this.

`parse_request` checks a body. A `Completion` makes its jobs, and once they have ended, its response.
"""

from manylora.frontend.openai.completion import Completion
from manylora.frontend.openai.errors import error_body, status_of
from manylora.frontend.openai.request import Request, parse_request

__all__ = ["Completion", "Request", "error_body", "parse_request", "status_of"]
