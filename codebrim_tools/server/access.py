"""Keeping other users of the machine, and other pages in the browser, out of the server."""

import secrets
import threading
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug.utils import redirect
from werkzeug.wrappers import Response


class AccessGuard:
    """WSGI middleware that serves `application` below /`token`/ only.

    The token is in the path, since a browser sends a cookie to every port of a host. `launch_token` redirects there
    once: it is for the browser's command line, which other users can read.
    """

    def __init__(self, application: WSGIApplication) -> None:
        self._application = application
        self.token, self.launch_token = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        self._launch_lock = threading.Lock()  # acquired by the first use, and never released

    def __call__(self, environment: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        host, port = environment.get("HTTP_HOST"), environment["SERVER_PORT"]
        prefix, separator, path = environment["PATH_INFO"][1:].partition("/")
        is_own_host = host in (f"127.0.0.1:{port}", f"localhost:{port}")
        if is_own_host and environment.get("HTTP_ORIGIN") in (None, f"http://{host}"):
            has_token = secrets.compare_digest(prefix.encode(), self.token.encode())
            if has_token and separator:
                environment |= {"SCRIPT_NAME": f"/{prefix}", "PATH_INFO": f"/{path}"}
                return self._application(environment, start_response)
            if has_token or self._consume_launch_token(prefix):
                return redirect(f"/{self.token}/")(environment, start_response)
        return Response("Refused. Open the address that `codebrim review` printed.\n", 403)(environment, start_response)

    def _consume_launch_token(self, candidate: str) -> bool:
        is_valid = secrets.compare_digest(candidate.encode(), self.launch_token.encode())
        return is_valid and self._launch_lock.acquire(blocking=False)
