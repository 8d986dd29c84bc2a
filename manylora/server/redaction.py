"""Keeps the server's paths out of the errors that clients get. The log has them whole."""

import os
import re
from collections.abc import Iterable

from manylora.errors import show
from manylora.storage.urls import is_url

_ABSOLUTE = re.compile(r"(?<![\w/:.#~-])(/[^/\s]+)(?:/[^/\s]+)*/(?=[^/\s])")  # all but a path's last part


class Redactor:
    def __init__(self, places: Iterable[str], model_name: str) -> None:
        """A path within one of `places` loses that start. Any other that could be on this machine keeps its end."""
        forms = {form for place in places for form in (place, place if is_url(place) else os.path.realpath(place))}
        starts = sorted({form.rstrip("/") for form in forms} - {""}, key=len, reverse=True)
        within = [f"{re.escape(each)}/" for each in starts]
        itself = [rf"{re.escape(each)}(?![\w-])" for each in starts if "/" in each]  # a plain word is no secret
        self._within, self._itself = (re.compile(rf"(?<![\w/.-])(?:{'|'.join(e) or '(?!)'})") for e in (within, itself))
        self._top_folders = {f"/{name}" for name in os.listdir("/")}  # noqa: PTH208 (only the names are wanted)
        self._model_name = show(model_name)  # which may be a path, and is public

    def __call__(self, message: str) -> str:
        return self._model_name.join(map(self._redact, message.split(self._model_name)))

    def _redact(self, text: str) -> str:
        text = self._itself.sub("the server's folder", self._within.sub("", text))
        return _ABSOLUTE.sub(lambda found: "" if found[1] in self._top_folders else found[0], text)
