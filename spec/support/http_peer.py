"""A web server for ctx.http to call. Usage: http_peer.py [CERTIFICATE KEY [CLIENTS]]. Prints its port."""
import gzip
import http.server
import json
import ssl
import sys
import time
import zlib

RAW = {
    "/headers": b"HTTP/1.1 103 Early Hints\r\nX-Early: 1\r\n\r\n"
    b"HTTP/1.1 404 Not Found\r\nX-Twice: a\r\nSet-Cookie: a=1\r\nX-TWICE: b\r\nSet-Cookie: b=2\r\n"
    b"X-Folded: a\r\n b\r\nTransfer-Encoding: chunked\r\n\r\n2\r\na\0\r\n1\r\n\xff\r\n0\r\n\r\n",
    "/redirect": b"HTTP/1.1 302 Found\r\nLocation: /echo\r\nContent-Length: 0\r\n\r\n",
    "/cut": b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\nConnection: close\r\n\r\nabc",
}
# The status, the Content-Encoding and the body.
ENCODED = {
    "/gzip": lambda: (200, "gzip", gzip.compress(b"a\0\xff")),
    "/deflate": lambda: (200, "Deflate", zlib.compress(b"a\0\xff")),
    "/gzip-twice": lambda: (200, "gzip, gzip", gzip.compress(gzip.compress(b"a\0\xff"))),
    "/gzip-file": lambda: (200, "identity", gzip.compress(b"", mtime=0)),
    "/gzip-empty": lambda: (200, "gzip", b""),
    "/gzip-part": lambda: (206, "gzip", b"\x1f\x8b"),
    "/gzip-cut": lambda: (200, "gzip", gzip.compress(b"abc")[:-4]),
    "/gzip-bomb": lambda: (200, "gzip", gzip.compress(bytes(1 << 20)) * 4096),
    "/unknown": lambda: (200, "aws-chunked", b"a\0\xff"),
}
ENDLESS = {"/endless-body": b"HTTP/1.1 200 OK\r\n\r\n", "/endless-headers": b"HTTP/1.1 200 OK\r\n"}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.path == "/slow":
            time.sleep(60)
        elif self.path in RAW:
            self.wfile.write(RAW[self.path])
            self.close_connection = self.path == "/cut"
        elif self.path in ENCODED:
            status, encoding, content = ENCODED[self.path]()
            self.send_response(status)
            self.send_header("Content-Encoding", encoding)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)
        elif self.path in ENDLESS:
            self.wfile.write(ENDLESS[self.path])
            while True:
                self.wfile.write(b"X-More: " + b"x" * 8000 + b"\r\n")
        else:
            self.echo(body)

    def echo(self, body):
        text = json.dumps({
            "method": self.command,
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "hex": body.hex(),
            "port": self.client_address[1],
            "client": self.connection.getpeercert() if len(sys.argv) > 3 else None,
        }).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(text)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer


server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
if len(sys.argv) > 1:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*sys.argv[1:3])
    if len(sys.argv) > 3:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(sys.argv[3])
    server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
