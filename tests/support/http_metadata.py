"""A server that answers like Mooncake's HTTP metadata server. test_like_mooncake.py runs that."""

import base64
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


class HttpServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, port=0, *, certificates=None, login=None):
        super().__init__(("127.0.0.1", port), _Handler)
        if certificates:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificates.cert, certificates.key)
            tls.load_verify_locations(certificates.ca)
            tls.verify_mode = ssl.CERT_REQUIRED
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if certificates else 'http'}://127.0.0.1:{self.server_port}/metadata"
        self.authorization = login and f"Basic {base64.b64encode(login.encode()).decode()}"
        self.values, self.lock = {}, threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, body = self.apply(urlsplit(self.path), sent, self.server.values)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_DELETE = answer

    def apply(self, target, sent, values):
        (key,) = parse_qs(target.query)["key"]
        if self.headers["Authorization"] != self.server.authorization:
            return 401, b""
        if target.path != "/metadata" or (self.command != "PUT" and key not in values):
            return 404, b"metadata not found"
        if self.command == "PUT":
            if "rpc_meta" in key and key in values:
                return 400, b"Duplicate rpc_meta key not allowed"
            values[key] = sent
        return 200, values.pop(key) if self.command == "DELETE" else values[key]

    def log_message(self, *arguments):
        pass
