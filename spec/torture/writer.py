"""An outside program: each transaction writes a row of its own and sends a message about it.

Usage: writer.py DATABASE DESTINATION PAUSE_SECONDS. It runs until SIGTERM, then prints how many
transactions it made and its longest wait for the write lock. It has Python's default timeout, 5 s.
"""
import contextlib
import json
import signal
import sqlite3
import sys
import time

database, destination, pause = sys.argv[1:]
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))

count = longest = 0
while not stopping:
    # With no connection left open, a host that restarts must recover the WAL.
    with contextlib.closing(sqlite3.connect(database, isolation_level=None)) as db:
        started = time.monotonic()
        db.execute("BEGIN IMMEDIATE")
        longest = max(longest, time.monotonic() - started)
        db.execute("CREATE TABLE IF NOT EXISTS written (n INTEGER PRIMARY KEY)")
        n = db.execute("INSERT INTO written DEFAULT VALUES").lastrowid
        db.execute(
            "INSERT INTO moonbean_outbox (destination, body, headers) VALUES (?, ?, ?)",
            (destination, json.dumps({"source": "sql", "n": n}), json.dumps({"JMSXGroupID": f"sql{n % 3}"})),
        )
        db.execute("ROLLBACK" if count % 7 == 6 else "COMMIT")
    count += 1
    time.sleep(float(pause))
print(json.dumps({"count": count, "longest": longest}))
