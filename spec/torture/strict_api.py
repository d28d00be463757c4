"""An API that allows 10 requests in any second, by a sliding window. Prints its port, and then a
line for each request: its time, its status and its body. Usage: strict_api.py DOWN_FILE.
While that file exists it answers 503."""
import collections
import http.server
import os
import sys
import threading
import time

LIMIT = 10
lock = threading.Lock()
accepted = collections.deque(maxlen=LIMIT)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        with lock:
            now = time.monotonic()
            refused = len(accepted) == LIMIT and now - accepted[0] < 1
            status = 503 if os.path.exists(sys.argv[1]) else 429 if refused else 200
            if status == 200:
                accepted.append(now)
            print(now, status, body, flush=True)
        self.wfile.write(b"HTTP/1.1 %d \r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n" % status)


server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_address[1], flush=True)
server.serve_forever()
