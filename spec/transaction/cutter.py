"""Passes connections from one loopback port to another. Usage: cutter.py PORT TARGET.

It prints a line for each connection. SIGUSR1 cuts those that are open.
"""
import asyncio
import signal
import sys

clients = set()


async def copy(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    except OSError:
        pass
    writer.close()


async def serve(reader, writer):
    print("connected", flush=True)
    clients.add(writer)
    try:
        answers, server = await asyncio.open_connection("127.0.0.1", int(sys.argv[2]))
        await asyncio.gather(copy(reader, server), copy(answers, writer))
    except OSError:
        writer.close()
    clients.discard(writer)


def cut():
    for writer in clients:
        writer.transport.abort()


async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, cut)
    await (await asyncio.start_server(serve, "127.0.0.1", int(sys.argv[1]))).serve_forever()


asyncio.run(main())
