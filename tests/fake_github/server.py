"""The HTTP side of the fake GitHub: tokens, permissions, pages and faults, on loopback."""

import json
import re
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from fake_github import openapi
from fake_github.api import ROUTES, Refused

PREFIX = "/api/v3"  # as on an enterprise server, so that a client which drops the path is caught
TOKEN = "s3cret-token-of-the-fake-server"


@dataclass
class Fault:
    """Interferes with the next `times` requests that match, once `skip` of them have passed."""

    request: str  # a regular expression for "METHOD /path"
    status: int | None = None
    headers: dict = field(default_factory=dict)
    body: object = None  # bytes are sent as they are
    times: int = 1
    skip: int = 0
    applied: bool = False  # the request takes effect although the answer is an error
    then: Callable | None = None  # runs after the request, before its answer is sent


class Server:
    def __init__(self, hub, *, checked=True):
        self.hub = hub
        self._description = openapi.load() if checked else None
        self.permissions = None  # as in a workflow; None allows everything
        self.page_limit = 100
        self.faults = []
        self.log = []  # "METHOD /path"
        self.problems = []  # whatever GitHub's description, or the fake itself, objects to
        self._lock = threading.Lock()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.origin = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    @property
    def env(self):
        return {
            "GITHUB_API_URL": self.origin + PREFIX,
            "GITHUB_SERVER_URL": self.origin,
            "GITHUB_REPOSITORY": self.hub.name,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def fault(self, *args, **kwargs):
        self.faults.append(Fault(*args, **kwargs))

    def writes(self):
        return [line for line in self.log if not line.startswith("GET")]

    def answer(self, method, target, headers, raw):
        """Status, headers and body."""
        url = urlsplit(target)
        line = f"{method} {url.path.removeprefix(PREFIX)}"
        with self._lock:
            self.log.append(line)
            fault = self._fault_for(line)
            try:
                if fault.status is None or fault.applied:
                    reply = self._routed(method, url, headers, json.loads(raw) if raw else None)
                if fault.then:
                    fault.then()
            except Exception:
                self.problems.append(f"{line}: {traceback.format_exc()}")
                return 400, {}, {"message": "the fake server objects"}
        return (fault.status, fault.headers, fault.body or {"message": "Fault"}) if fault.status else reply

    def _fault_for(self, line):
        for fault in self.faults:
            if fault.times and re.search(fault.request, line):
                fault.skip -= 1
                if fault.skip < 0:
                    fault.times -= 1
                    return fault
        return Fault("")

    def _routed(self, method, url, headers, body):
        assert headers["User-Agent"], "GitHub refuses a request with no User-Agent"
        assert headers["X-GitHub-Api-Version"], "the API's version is not pinned"
        route, names = _route_for(method, url.path)
        query = dict(parse_qsl(url.query))
        description = self._description
        if description:
            description.check_request(method, route.template, names | query, body)
        extra = {}
        try:
            self._authorise(route, headers["Authorization"])
            status, data = route.status, route.call(self.hub, names, query, body)
            if route.paged:
                data, extra = self._page(data, route.key, url.path, query)
        except Refused as refusal:
            status, data = refusal.status, {"message": refusal.message}
        if description:
            data = description.reply(method, route.template, status, data)
        return status, extra, data

    def _authorise(self, route, header):
        if header not in (f"token {TOKEN}", f"Bearer {TOKEN}"):
            raise Refused(401, "Bad credentials")
        enough = ("read", "write") if route.method == "GET" else ("write",)
        if route.scope and self.permissions is not None and self.permissions.get(route.scope) not in enough:
            raise Refused(403, "Resource not accessible by integration")

    def _page(self, items, key, path, query):
        size, number = min(int(query.get("per_page", 30)), self.page_limit), int(query.get("page", 1))
        page = items[(number - 1) * size : number * size]
        following = f"{self.origin}{path}?{urlencode(query | {'page': number + 1})}"
        link = {"Link": f'<{following}>; rel="next"'} if number * size < len(items) else {}
        return ({"total_count": len(items), key: page} if key else page), link


def _route_for(method, path):
    for route in ROUTES:
        template = PREFIX + route.template.replace("/ref/{ref}", "/ref/(?P<ref>.+)")
        match = re.fullmatch(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", template), path)
        if match and route.method == method:
            return route, {name: unquote(value) for name, value in match.groupdict().items()}
    raise AssertionError("the fake server has no such endpoint")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, data = self.server.owner.answer(self.command, self.path, self.headers, raw)
        body = b"" if data is None else data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        usual = {"Content-Type": "application/json; charset=utf-8", "Content-Length": len(body)}
        for name, value in (usual | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def log_message(self, *args):
        pass
