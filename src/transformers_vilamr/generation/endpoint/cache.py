"""Keeping an endpoint's responses, so that a restarted run does not pay for them again."""

import hashlib
import json
from pathlib import Path

from pydantic import ValidationError

from ...errors import InputError
from .bodies import Body
from .responses import Response


class ResponseCache:
    """A file for each good response, named by a digest of the whole request, media included."""

    def __init__(self, folder: Path, url: str) -> None:
        self._folder, self._url = folder.expanduser(), url.rstrip("/")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"`cache_dir` '{folder}' cannot be made a folder: {error.strerror}.") from error

    def get(self, request: Body) -> Response | None:
        try:
            return Response.model_validate_json(self._path(request).read_bytes())
        except FileNotFoundError, ValidationError:  # A run that was killed may have left half a file.
            return None

    def put(self, request: Body, response: Response) -> None:
        self._path(request).write_text(response.model_dump_json(exclude_none=True), encoding="utf-8")

    def _path(self, request: Body) -> Path:
        digest = hashlib.sha256(json.dumps([self._url, request], sort_keys=True).encode())
        return self._folder / f"{digest.hexdigest()}.json"
