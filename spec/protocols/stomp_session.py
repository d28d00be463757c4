"""Drives a host with python3-stomp. Usage: stomp_session.py PORT VERSION TOKEN [AUTHORITY]"""
import queue
import ssl
import sys

import stomp

port, version, token, *authority = sys.argv[1:]
address = [("localhost", int(port))]
orders = "/queue/python" + version


class Inbox(stomp.ConnectionListener):
    def __init__(self):
        self.messages, self.receipts, self.beats = queue.Queue(), queue.Queue(), queue.Queue()

    def on_message(self, frame):
        self.messages.put(frame)

    def on_receipt(self, frame):
        self.receipts.put(frame.headers["receipt-id"])

    def on_heartbeat(self):
        self.beats.put(True)

    def on_error(self, frame):
        print(frame.body, file=sys.stderr)


kind = {"1.0": stomp.Connection10, "1.1": stomp.Connection11, "1.2": stomp.Connection12}[version]
options = {} if version == "1.0" else {"heartbeats": (0, 100), "heart_beat_receive_scale": 300}
connection, inbox = kind(address, auto_decode=False, **options), Inbox()
if authority:
    connection.set_ssl(address, ca_certs=authority[0], ssl_version=ssl.PROTOCOL_TLS_CLIENT)
connection.set_listener("", inbox)
connection.connect("anyone", token, wait=True)


def settle(method, frame, **more):
    headers = frame.headers
    if version == "1.1":
        method(headers["message-id"], headers["subscription"], **more)
    else:
        method(headers.get("ack", headers["message-id"]), **more)


def receive():
    return inbox.messages.get(timeout=20)


binary = bytes(range(256))
note = "plain" if version == "1.0" else "a:b\\c\nd"
connection.send(orders, b"small", headers={"amount": "5"})
connection.send(orders, binary, headers={"amount": "500", "note": note}, receipt="sent")
assert inbox.receipts.get(timeout=20) == "sent"

connection.subscribe(orders, id="large", ack="client-individual", headers={"selector": "amount > 100"})
order = receive()
assert (order.body, order.headers["note"]) == (binary, note)
if version != "1.0":
    settle(connection.nack, order)
    order = receive()
    assert order.headers["redelivered"] == "true"
    assert inbox.beats.get(timeout=20)

aborted = connection.begin()
connection.send(orders + ".done", b"aborted", transaction=aborted)
connection.abort(aborted)
committed = connection.begin()
connection.send(orders + ".done", b"committed", transaction=committed)
settle(connection.ack, order, transaction=committed)
connection.commit(committed)

# As RabbitMQ's users write it: Python's own booleans, and settling after UNSUBSCRIBE.
durable = {"durable": True, "auto-delete": False, "prefetch-count": 2}
connection.subscribe("/exchange/amq.topic/px.#", id="px", ack="client-individual", headers=durable)
connection.unsubscribe(id="px")
for price in (b"1", b"2"):
    connection.send("/topic/px.eu", price, persistent=True, expiration=600000)
connection.subscribe("/topic/px.>", id="px", ack="client-individual", headers=durable)
first, second = receive(), receive()
connection.unsubscribe(id="px")
settle(connection.ack, first)
if version != "1.0":
    settle(connection.nack, second, requeue=False)
    connection.subscribe("/amq/queue/DLQ.px.eu", id="dead")
    assert receive().body == b"2"

connection.send("/queue/echo", b"ping", headers={"reply-to": "/temp-queue/answers"})
assert receive().body == b"PING"
connection.disconnect(receipt="end")
assert inbox.receipts.get(timeout=20) == "end"
