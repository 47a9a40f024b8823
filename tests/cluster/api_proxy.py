"""A loopback proxy in front of the real API server, which counts calls and can spoil its answers."""

import contextlib
import http.server
import json
import threading
from collections.abc import Iterator
from pathlib import Path

import requests

from tests.cluster.control_plane import ControlPlane


class ApiProxy(http.server.ThreadingHTTPServer):
    """`faults` are used up one a call: a status, `cut` (the answer breaks off), `expire` (a new token), or None."""

    def __init__(self, control_plane: ControlPlane, kubeconfig: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.control_plane, self.kubeconfig = control_plane, kubeconfig
        self.calls: list[str] = []
        self.faults: Iterator[int | str | None] = iter(())
        self.token = 0
        self.issue_token()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def issue_token(self) -> None:
        self.token += 1
        config = json.loads(self.control_plane.kubeconfig.read_text())
        config["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{self.server_address[1]}"}
        config["users"][0]["user"] = {"token": f"token-{self.token}"}
        draft = self.kubeconfig.with_suffix(".draft")
        draft.write_text(json.dumps(config))
        draft.replace(self.kubeconfig)

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def _forward(self) -> None:
        proxy, plane = self.server, self.server.control_plane
        proxy.calls.append(f"{self.command} {self.path}")
        body, fault = self.rfile.read(int(self.headers.get("Content-Length", 0))), next(proxy.faults, None)
        if fault == "expire":
            proxy.issue_token()
        if self.headers.get("Authorization") != f"Bearer token-{proxy.token}":
            fault = 401
        if isinstance(fault, int):
            status, content = fault, json.dumps({"kind": "Status", "message": http.HTTPStatus(fault).phrase}).encode()
        else:
            headers = {"Authorization": f"Bearer {plane.credentials.token}", "Content-Type": "application/json"}
            with requests.Session() as session:
                session.trust_env, session.verify = False, str(plane.credentials.certificate)
                answer = session.request(self.command, plane.url + self.path, data=body, headers=headers)
            status, content = answer.status_code, answer.content
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_POST = do_DELETE = _forward

    def log_message(self, *_: object) -> None:
        pass
