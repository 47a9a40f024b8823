"""A loopback server that answers as a test says, for what the real services do and their emulators do not."""

import http.server
import json
import threading
from collections.abc import Callable
from typing import Any

type Answer = tuple[int, dict[str, str], Any]


class ScriptedServer(http.server.ThreadingHTTPServer):
    """`answer(method, path)` gives the status, the headers and the body, as bytes or data. None hangs up."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.calls: list[str] = []
        self.answer: Callable[[str, str], Answer | None] = lambda *_: (404, {}, {})
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer_in_turn(self, *answers: Answer | None) -> None:
        remaining = iter(answers)
        self.answer = lambda *_: next(remaining)

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def _answer(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.calls.append(f"{self.command} {self.path}")
        if not (answer := self.server.answer(self.command, self.path)):
            return
        status, headers, body = answer
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": str(len(body))} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_DELETE = _answer

    def log_message(self, *_: object) -> None:
        pass
