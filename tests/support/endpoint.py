"""A stand-in for an OpenAI-compatible endpoint, on loopback, whose answers and faults a test writes."""

import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

#: In an answer, this sends only comments, until the client leaves.
STALL = object()
#: This closes the connection in the middle of the body.
CUT = object()


@dataclass
class Refusal:
    status: int
    message: str = "No."
    headers: dict = field(default_factory=dict)


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def words(text):
    return [*(delta(content=piece) for piece in text.replace(" ", "\0 ").split("\0")), delta("stop")]


def call(name, arguments="{}", index=0):
    function = {"name": name, "arguments": arguments}
    return delta(tool_calls=[{"index": index, "id": f"theirs_{name}", "type": "function", "function": function}])


class Endpoint(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        #: Each is a `Refusal`, or a list of chunks and obstacles. Once they are used up, `answer` makes them.
        self.answers = []
        self.answer = lambda body: words("It is noon.")
        self.bodies, self.headers = [], []
        self.open_requests = 0


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.bodies.append(body)
        server.headers.append(self.headers)
        answer = server.answers.pop(0) if server.answers else server.answer(body)
        server.open_requests += 1
        try:
            self._refuse(answer) if isinstance(answer, Refusal) else self._stream(answer)
        except OSError:
            self.close_connection = True
        finally:
            server.open_requests -= 1

    def _refuse(self, refusal):
        data = json.dumps({"error": {"message": refusal.message}}).encode()
        self._begin(refusal.status, {"Content-Length": len(data), **refusal.headers})
        self.wfile.write(data)

    def _stream(self, answer):
        self._begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for step in answer:
            if step is CUT:
                raise ConnectionAbortedError
            if step is STALL:
                for _ in range(3000):
                    self._send(": waiting\n\n")
                    time.sleep(0.01)
            elif isinstance(step, threading.Event):
                step.wait(60)
            else:
                self._send(f"data: {step if isinstance(step, str) else json.dumps(step, ensure_ascii=False)}\n\n")
        self._send("data: [DONE]\n\n")
        self._send("")

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _send(self, text):
        data = text.encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def log_message(self, *args):
        pass


@contextmanager
def endpoint():
    with Endpoint() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
