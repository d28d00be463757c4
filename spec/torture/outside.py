"""Another program on the database, with Python's defaults: a timeout of 5 s, and automatic checkpoints.

Usage: outside.py DATABASE PORT MANNER. Each line that comes on a loopback connection is run as SQL, and
answered with "ok" or the error. The SQL may call sleep(SECONDS). MANNER is "free", or "turns" (see Turns).
"""
import collections
import contextlib
import socketserver
import sqlite3
import sys
import threading
import time

database, port, manner = sys.argv[1:]


class Turns:
    """Keeps this program's writes apart from its own checkpoints. Both still race the host's.

    Before SQLite 3.51.3 the two can lose a commit between them, which only a running host prevents.
    """

    OPPOSITES = {b"INSERT": b"wal_checkpoint", b"wal_checkpoint": b"INSERT"}

    def __init__(self):
        self.changed, self.running = threading.Condition(), collections.Counter()

    @contextlib.contextmanager
    def take(self, sql):
        kind = next((word for word in self.OPPOSITES if word in sql), b"read")
        with self.changed:
            self.changed.wait_for(lambda: not self.running[self.OPPOSITES.get(kind)])
            self.running[kind] += 1
        try:
            yield
        finally:
            with self.changed:
                self.running[kind] -= 1
                self.changed.notify_all()


turns = Turns()


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        db = None
        for count, line in enumerate(self.rfile):
            try:
                db = db or sqlite3.connect(database, isolation_level=None)
                db.create_function("sleep", 1, time.sleep)
                with turns.take(line) if manner == "turns" else contextlib.nullcontext():
                    db.executescript(line.decode())
                answer = "ok"
            except sqlite3.Error as error:
                answer = f"{error.sqlite_errorname} {error}"
            # With no connection left open, a host that restarts must recover the WAL.
            if db and (answer != "ok" or count % 4 == 0):
                db.close()
                db = None
            self.wfile.write(answer.encode() + b"\n")


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True


Server(("127.0.0.1", int(port)), Handler).serve_forever()
