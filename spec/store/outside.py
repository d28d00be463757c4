"""Another program's connections to the database: outside.py DATABASE DIRECTORY.

It runs the statements in DIRECTORY/1.sql, 2.sql and so on as each appears, and then makes N.done.
A file's first line names the connection. None waits for a lock, and all stay open.
"""
import itertools
import pathlib
import sqlite3
import sys
import time

connections = {}
for number in itertools.count(1):
    order = pathlib.Path(sys.argv[2], f"{number}.sql")
    while not order.exists():
        time.sleep(0.002)
    name, *statements = order.read_text().splitlines()
    if name not in connections:
        connections[name] = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=0)
    for statement in statements:
        connections[name].execute(statement).fetchall()
    order.with_suffix(".done").touch()
