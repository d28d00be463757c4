"""CONTROL_PORT LISTEN:TARGET...: passes PostgreSQL connections on loopback, and cuts them around a COMMIT.

Each line on the control port asks for one cut, which is printed once it has been made:

  before   the server never gets the COMMIT
  late     the client is cut off, and the server gets the COMMIT a little later
  after    the server has committed, and the client never hears
  any      the server gets some other request, and the client never hears
  none     forgets the cuts that are still owed
"""
import asyncio
import contextlib
import re
import sys

COMMIT = re.compile(rb"(^|;)\s*COMMIT\b", re.IGNORECASE)
ENCRYPTION_REQUESTS = (80877103, 80877104)
LATE_SECONDS = 0.3
owed = []


def take(*kinds):
    kind = next((kind for kind in owed if kind in kinds), None)
    if kind:
        owed.remove(kind)
        print(kind, flush=True)
    return kind


async def batches(reader):
    """Yields the whole messages that have arrived, as lists."""
    rest = b""
    while data := await reader.read(1 << 16):
        rest += data
        messages, start = [], 0
        while start + 5 <= len(rest):
            end = start + 1 + int.from_bytes(rest[start + 1:start + 5], "big")
            if end > len(rest):
                break
            messages.append(rest[start:end])
            start = end
        rest = rest[start:]
        yield messages


def commits(message, prepared):
    first, second, *_ = message[5:].split(b"\0", 2) + [b""]
    if message[:1] == b"P":
        prepared[first] = bool(COMMIT.search(second))
    return message[:1] == b"Q" and COMMIT.search(first) or message[:1] == b"B" and prepared.get(second)


async def pass_requests(requests, client, server):
    prepared = {}
    async for messages in batches(requests):
        at = next((index for index, message in enumerate(messages) if commits(message, prepared)), None)
        kind = take("any") if at is None else take("before", "late")
        if not kind:
            server.write(b"".join(messages))
            continue
        client.transport.abort()
        server.write(b"".join(messages[:at]))
        await asyncio.sleep(LATE_SECONDS)
        if kind == "late":
            server.write(b"".join(messages[at:]))
            await asyncio.sleep(LATE_SECONDS)
        return


async def pass_replies(replies, client):
    with contextlib.suppress(OSError):
        async for messages in batches(replies):
            if b"C\0\0\0\x0bCOMMIT\0" in messages and take("after"):
                break
            if not client.is_closing():
                client.write(b"".join(messages))
    client.close()


async def relay(target, requests, client):
    with contextlib.closing(client), contextlib.suppress(OSError, EOFError):
        while True:
            length = await requests.readexactly(4)
            greeting = await requests.readexactly(int.from_bytes(length, "big") - 4)
            if int.from_bytes(greeting[:4], "big") not in ENCRYPTION_REQUESTS:
                break
            client.write(b"N")
        replies, server = await asyncio.open_connection("127.0.0.1", target)
        server.write(length + greeting)
        answering = asyncio.create_task(pass_replies(replies, client))
        with contextlib.closing(server), contextlib.suppress(OSError):
            await pass_requests(requests, client, server)
        await answering


async def obey(lines, _):
    async for line in lines:
        owed[:] = [] if line == b"none\n" else owed + [line.decode().strip()]


async def main(control, *routes):
    for route in routes:
        port, target = route.split(":")
        await asyncio.start_server(lambda *client, target=target: relay(target, *client), "127.0.0.1", port)
    await (await asyncio.start_server(obey, "127.0.0.1", control)).serve_forever()


asyncio.run(main(*sys.argv[1:]))
