"""OpenAI's completions and chat completions, as JSON values. The server and batch jobs share this.

`parse_request` checks a body. A `Completion` makes its jobs, and once they have ended, its response.
"""

from manylora.openai_format.completion import Completion
from manylora.openai_format.errors import error_body, status_of
from manylora.openai_format.request import Request, parse_request

__all__ = ["Completion", "Request", "error_body", "parse_request", "status_of"]
