"""ASGI middleware that blocks requests from other web sites, and from other accounts on this computer."""

import re
import secrets

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
# Any port is valid, because a forwarded port (ssh -L) differs from the server's. DNS rebinding needs a foreign name.
_LOOPBACK_HOST_PATTERN = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::(?P<port>[0-9]{1,5}))?")
_MAX_JSON_BYTES = 1 << 20
_TOKEN_BYTES = 24
_MISSING_TOKEN_MESSAGE = "This viewer is private. Open the full URL that seethru view printed, including its token."
_FOREIGN_HOST_MESSAGE = "This viewer responds only at 127.0.0.1 and localhost."


class SameOriginMiddleware:
    """Rejects a foreign Host (DNS rebinding), a foreign Origin (request forgery) and oversized POST bodies."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        rejection = self._validate_request(scope) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send_with_headers)

    def _validate_request(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        origin = f"http://{host}"
        if not _LOOPBACK_HOST_PATTERN.fullmatch(host) or headers.get("origin", origin) != origin:
            return JSONResponse({"error": "this viewer accepts requests only from its own page"}, 403)
        # Uploads use PUT and are counted as they stream, but a POST body is read into memory in full.
        is_too_large = "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _MAX_JSON_BYTES
        if scope["method"] == "POST" and is_too_large:
            return JSONResponse({"error": "the request body is too large"}, 413)
        return None


class TokenAuthMiddleware:
    """Rejects every request that lacks the token. A token in the URL is exchanged for a cookie.

    Attributes:
        token: The token of the printed URL.
        launch_token: The token for the browser that the command opens. It is valid only once, because every account
            can read a process's command line.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.token = secrets.token_urlsafe(_TOKEN_BYTES)
        self.launch_token = secrets.token_urlsafe(_TOKEN_BYTES)
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = None if scope["type"] == "lifespan" else self._verify_token(HTTPConnection(scope))
        await (response or self._app)(scope, receive, send)

    def _verify_token(self, request: HTTPConnection) -> Response | None:
        host_match = _LOOPBACK_HOST_PATTERN.fullmatch(request.headers.get("host", "").lower())
        if host_match is None:
            return PlainTextResponse(_FOREIGN_HOST_MESSAGE, 403)
        cookie_name = f"seethru-{host_match['port'] or 80}"  # browsers share cookies between ports
        candidate_token = request.query_params.get("token")
        is_launch_token = _compare_tokens(candidate_token, self.launch_token)
        if is_launch_token:
            self.launch_token = secrets.token_urlsafe(_TOKEN_BYTES)
        if not (
            is_launch_token
            or _compare_tokens(candidate_token, self.token)
            or _compare_tokens(request.cookies.get(cookie_name), self.token)
        ):
            return PlainTextResponse(_MISSING_TOKEN_MESSAGE, 403)
        if candidate_token is None:
            return None
        redirect = RedirectResponse("/", 303, {"Cache-Control": "no-store"})
        redirect.set_cookie(cookie_name, self.token, httponly=True, samesite="lax")
        return redirect


def _compare_tokens(candidate_token: str | None, token: str) -> bool:
    return secrets.compare_digest((candidate_token or "").encode(errors="replace"), token.encode())
