"""Peers without a token, which start requests on a host's loopback ports and never finish them.

    strangers.py COUNT PORT:KIND...

The peers are shared out among the ports and kinds. A kind that starts with "tls+" shakes hands
first. It prints "stuck" once the host takes no more from any of them, and holds on until killed.
"""
import resource
import socket
import ssl
import struct
import sys
import time

KIB, MIB = 1 << 10, 1 << 20
FILLER = memoryview(b"x" * 16 * MIB)
GREETING = b"\0SP\0\0\x30\0\0"
POST = b"POST /hook HTTP/1.1\r\nHost: localhost\r\n"


def nng(announced, start):
    return GREETING + struct.pack(">QI", announced, 1 << 31) + start


def client_hello(announced):
    """TLS records with most of a ClientHello of this length."""
    text = b"\1" + struct.pack(">I", announced)[1:] + b"x" * (announced - 100)
    parts = (text[at:at + 16 * KIB] for at in range(0, len(text), 16 * KIB))
    return b"".join(b"\x16\3\1" + struct.pack(">H", len(part)) + part for part in parts)


KINDS = {
    "silent": [],
    "hello": [client_hello(128 * KIB)],
    "nng-body": [nng(60 * MIB, b"SEND\ndestination:q\n\n"), FILLER[:MIB]],
    "nng-head": [nng(60 * MIB, b"CONNECT\npasscode:"), FILLER[:63 * KIB]],
    "nng-unread": [GREETING + struct.pack(">QI", 4, 1 << 31) * 2000],
    "stomp-head": [b"CONNECT\npasscode:", FILLER[:63 * KIB]],
    "stomp-lines": [b"CONNECT\n" + b"a:\n" * 21000 + b"\n"],
    "http-head": [POST + b"X: ", FILLER[:70 * KIB]],
    "http-lines": [POST + b"a:\r\n" * 17000],
    "small-body": [POST + b"Content-Length: 65536\r\n\r\n", FILLER[:65535]],
    "body": [POST + b"Content-Length: %d\r\n\r\n" % MIB, FILLER[:MIB - 1]],
    "huge-body": [POST + b"Content-Length: %d\r\n\r\n" % (16 * MIB), FILLER[:16 * MIB - 1]],
    "chunked": [POST + b"Transfer-Encoding: chunked\r\n\r\nffffff\r\n", FILLER[:15 * MIB]],
}

CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
CONTEXT.check_hostname = False
CONTEXT.verify_mode = ssl.CERT_NONE


class Peer:
    def __init__(self, target):
        port, kind = target.split(":")
        self.parts = [memoryview(part) for part in KINDS[kind.removeprefix("tls+")]]
        self.socket = socket.socket()
        # Keeps the kernel's share of a thousand peers small.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 * KIB)
        self.socket.connect(("127.0.0.1", int(port)))
        self.socket.setblocking(False)
        if kind.startswith("tls+"):
            self.socket = CONTEXT.wrap_socket(self.socket, do_handshake_on_connect=False)

    def push(self):
        """Sends all that the host will take now, and returns whether it took any."""
        moved = False
        try:
            while self.parts:
                self.parts[0] = self.parts[0][self.socket.send(self.parts[0]):]
                moved = True
                if not self.parts[0]:
                    del self.parts[0]
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except OSError:
            self.parts = []
        return moved


_, most = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
targets = sys.argv[2:]
peers = [Peer(targets[index % len(targets)]) for index in range(int(sys.argv[1]))]
still_rounds = 0
while True:
    still_rounds = 0 if any([peer.push() for peer in peers]) else still_rounds + 1
    if still_rounds == 3:
        print("stuck", flush=True)
    time.sleep(0.03)
