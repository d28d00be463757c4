"""PORT USER PASSWORD: a stand-in for the STOMP acceptor of a stock ActiveMQ Artemis.

It was written from the source of Artemis 2.45, and keeps what surprises a client:

- No prefix means anything, and an address is multicast unless a header says otherwise.
- A message that no queue is bound for is confirmed and dropped.
- message-id is "consumer,message", and the window counts bytes, by either header.
- JMSXGroupID comes back as _AMQ_GROUP_ID, and NACK discards.
- A durable subscription that exists keeps its address and its filter.
- A filter compares no text with a number unless it asks to, and has its own names for JMS's headers.
- A body that is not bytes is sent as text, with no content-length, whatever it holds.

It has no JMS port: a SEND with `stand-in-type` set to `text` or `map` stands for a JMS client's message.
Its filters are only comparisons joined by AND. Durable things are in the file `journal`.
"""
import asyncio
import itertools
import json
import operator
import os
import re
import sys
import time

PORT, USER, PASSWORD = sys.argv[1:]
ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r", ":": "\\c"}
MEANINGS = {escape: text for text, escape in ESCAPES.items()}
OPERATORS = {"=": operator.eq, "<>": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt,
             ">=": operator.ge}
CONVERT = "convert_string_expressions:"

addresses = {}  # the routing types of each
queues = {}
duplicate_ids = set()
ids = itertools.count(time.time_ns() // 1000)


class Refusal(Exception):
    pass


def comparisons(selector):
    parts = [re.fullmatch(r"\s*(\w+)\s*(<>|<=|>=|[=<>])\s*('[^']*'|\d+)\s*", part)
             for part in selector.removeprefix(CONVERT).split(" AND ")]
    if not all(parts):
        raise Refusal(f'Invalid selector "{selector}"')
    return [part.groups() for part in parts]


def selects(selector, message):
    if selector is None:
        return True
    headers = message["headers"]
    own = {"AMQPriority": int(headers["priority"]), "AMQGroupID": headers.get("_AMQ_GROUP_ID"),
           "AMQDurable": "DURABLE" if headers["persistent"] == "true" else "NON_DURABLE"}
    for name, sign, literal in comparisons(selector):
        value, wanted = own.get(name, headers.get(name)), literal[1:-1] if literal[0] == "'" else int(literal)
        if isinstance(wanted, int) and selector.startswith(CONVERT) and str(value).isdigit():
            value = int(value)
        if type(value) is not type(wanted) or not OPERATORS[sign](value, wanted):
            return False
    return True


def matches(pattern, words):
    if not pattern:
        return not words
    if pattern[0] == "#":
        return any(matches(pattern[1:], words[skipped:]) for skipped in range(len(words) + 1))
    return bool(words) and pattern[0] in ("*", words[0]) and matches(pattern[1:], words[1:])


def map_as_text(entries):
    """The count of entries is read as the length of a string, whose bytes are those that follow it."""
    def string(text):
        return (2 * len(text)).to_bytes(4, "big") + text.encode("utf-16-le")
    encoded = b"".join(string(key) + b"\x0a" + string(value) for key, value in entries.items())
    return encoded[:len(entries) // 2 * 2].decode("utf-16-le").encode()


class Queue:
    def __init__(self, name, address, routing, selector):
        self.name, self.address, self.routing, self.selector = name, address, routing, selector
        self.waiting, self.consumers, self.deliveries = {}, [], {}

    def dispatch(self):
        for message in list(self.waiting.values()):
            ready = [consumer for consumer in self.consumers if consumer.credit > 0]
            if not ready:
                return
            consumer = next((each for each in ready if selects(each.selector, message)), None)
            if consumer:
                self.consumers.remove(consumer)
                self.consumers.append(consumer)
                consumer.deliver(self.waiting.pop(message["id"]))


def apply(kind, name, *details):
    if kind == "address":
        addresses.setdefault(name, set()).add(*details)
    elif kind == "queue":
        queues[name] = Queue(name, *details)
    elif kind == "duplicate":
        duplicate_ids.add((name, *details))
    elif kind == "add":
        queues[name].waiting[details[0]["id"]] = details[0]
    elif name in queues:
        queues[name].waiting.pop(*details, None)


def record(*change, durable=True):
    apply(*change)
    if durable:
        journal.write(json.dumps(change).encode() + b"\n")


def ensure(address, routing):
    routing = routing or "MULTICAST"
    if routing not in ("ANYCAST", "MULTICAST"):
        raise Refusal("No enum constant RoutingType." + routing)
    if routing not in addresses.get(address, ()):
        record("address", address, routing)
    if routing == "ANYCAST" and address not in queues:
        record("queue", address, address, routing, None)


class Consumer:
    def __init__(self, connection, subscription, queue, selector, window):
        self.connection, self.subscription, self.queue, self.selector = connection, subscription, queue, selector
        self.id, self.credit, self.held = next(ids), {0: 1, -1: float("inf")}.get(window, window), {}
        self.automatic = subscription.get("ack", "auto") == "auto"

    def deliver(self, message):
        name, count = f"{self.id},{message['id']}", self.queue.deliveries.get(message["id"], 0)
        self.queue.deliveries[message["id"]] = count + 1
        headers = {**message["headers"], "subscription": self.subscription["id"], "message-id": name,
                   "redelivered": str(count > 0).lower(), **({} if self.automatic else {"ack": name})}
        size = self.connection.write("MESSAGE", headers, message["body"].encode("latin-1"))
        if self.automatic:
            record("remove", self.queue.name, message["id"])
        else:
            self.held[name] = message, size
            self.credit -= size

    def close(self):
        queue = self.queue
        queue.consumers.remove(self)
        queue.waiting.update((message["id"], message) for message, _ in self.held.values())
        queue.waiting = dict(sorted(queue.waiting.items()))
        if queue.name.startswith("temporary."):
            del queues[queue.name]
        queue.dispatch()


class Connection:
    def __init__(self, reader, writer):
        self.reader, self.writer, self.consumers, self.client_id, self.valid = reader, writer, [], None, False

    def write(self, command, headers, body=b""):
        def escaped(text):
            return text if command == "CONNECTED" else "".join(ESCAPES.get(each, each) for each in text)
        lines = [command, *(escaped(name) + ":" + escaped(value) for name, value in headers.items())]
        frame = "\n".join(lines).encode() + b"\n\n" + body + b"\0\n"
        self.writer.write(frame)
        return len(frame)

    async def line(self):
        return (await self.reader.readuntil(b"\n")).decode().rstrip("\r\n")

    async def read(self):
        command, headers = "", {}
        while not command:
            command = await self.line()
        while line := await self.line():
            name, value = (re.sub(r"\\.", lambda found: MEANINGS[found[0]], part) for part in line.split(":", 1))
            headers.setdefault(name, value)
        body = await self.reader.readexactly(int(headers.get("content-length", 0)))
        return command, headers, body + (await self.reader.readuntil(b"\0"))[:-1]

    def on_connect(self, headers, _):
        if (headers.get("login"), headers.get("passcode")) != (USER, PASSWORD):
            raise Refusal(f"Security Error occurred: User name [{headers.get('login')}] or password is invalid")
        self.client_id, self.valid = headers.get("client-id"), True
        self.write("CONNECTED", {"version": "1.2", "heart-beat": "0,0",
                                 "server": "ActiveMQ-Artemis/2.45.0 ActiveMQ Artemis Messaging Engine"})

    on_stomp = on_connect

    def on_send(self, headers, body):
        address, routing = headers["destination"], headers.get("destination-type")
        ensure(address, routing)
        if "JMSXGroupID" in headers:
            headers["_AMQ_GROUP_ID"] = headers.pop("JMSXGroupID")
        if "_AMQ_DUPL_ID" in headers:
            if (address, headers["_AMQ_DUPL_ID"]) in duplicate_ids:
                return
            record("duplicate", address, headers["_AMQ_DUPL_ID"])
        headers = {"expires": "0", "priority": "4", "persistent": "false", **headers,
                   "timestamp": str(time.time_ns() // 1000000)}
        jms_type = headers.pop("stand-in-type", None)
        if jms_type:
            headers["__AMQ_CID"] = "java"
        if jms_type == "map":
            body = map_as_text(json.loads(body))
        if jms_type or not body:
            headers.pop("content-length", None)
        message = {"id": next(ids), "headers": headers, "body": body.decode("latin-1")}
        for queue in list(queues.values()):
            bound = routing in (None, queue.routing) and matches(queue.address.split("."), address.split("."))
            if bound and selects(queue.selector, message):
                durable = headers["persistent"] == "true" and not queue.name.startswith("temporary.")
                record("add", queue.name, message, durable=durable)
                queue.dispatch()

    def on_subscribe(self, headers, _):
        name = address = headers["destination"]
        selector = headers.get("selector")
        if selector is not None:
            comparisons(selector)
        ensure(address, headers.get("subscription-type"))
        if addresses[address] == {"MULTICAST"}:
            durable = headers.get("durable-subscription-name", headers.get("activemq.subscriptionName"))
            if durable and not self.client_id:
                raise Refusal("AMQ339009: Cannot create a subscriber on the durable subscription with no client-id")
            name = f"{self.client_id}.{durable}" if durable else f"temporary.{next(ids)}"
            if name not in queues:
                record("queue", name, address, "MULTICAST", selector, durable=bool(durable))
            selector = None
        window = int(headers.get("consumer-window-size", headers.get("activemq.prefetchSize", 10 * 1024)))
        self.consumers.append(Consumer(self, headers, queues[name], selector, window))
        queues[name].consumers.append(self.consumers[-1])
        return queues[name]

    def on_ack(self, headers, _):
        consumer = next((each for each in self.consumers if headers["id"] in each.held), None)
        if not consumer:
            raise Refusal("AMQ339027: failed to ack because no message with id: " + headers["id"])
        message, size = consumer.held.pop(headers["id"])
        consumer.credit += size
        record("remove", consumer.queue.name, message["id"])
        return consumer.queue

    on_nack = on_ack

    def on_disconnect(self, *_):
        self.valid = False

    async def serve(self):
        while True:
            command, headers, body = await self.read()
            receipt = {"receipt-id": headers["receipt"]} if "receipt" in headers else {}
            try:
                queue = getattr(self, "on_" + command.lower())(headers, body)
                if receipt:
                    self.write("RECEIPT", receipt)
                if queue:
                    queue.dispatch()
            except Refusal as refusal:
                self.write("ERROR", {"message": str(refusal), **receipt})
            if not self.valid:
                return


async def accept(reader, writer):
    connection = Connection(reader, writer)
    try:
        await connection.serve()
    except (asyncio.IncompleteReadError, ConnectionError):
        pass
    finally:
        for consumer in connection.consumers:
            consumer.credit = 0
        for consumer in connection.consumers:
            consumer.close()
        writer.close()


async def main():
    await (await asyncio.start_server(accept, "127.0.0.1", int(PORT), limit=1 << 26)).serve_forever()


if os.path.exists("journal"):
    with open("journal", "rb") as entries:
        for entry in entries:
            apply(*json.loads(entry))
journal = open("journal", "ab", buffering=0)
asyncio.run(main())
