"""As much of a Kafka 4 broker as it takes to refuse a SCRAM login. Prints its port, and then for each
login whether the client gave the nonce back as RFC 5802 asks."""
import socketserver
import struct

API_VERSIONS, HANDSHAKE, AUTHENTICATE = 18, 17, 36
UNSUPPORTED_VERSION, AUTHENTICATION_FAILED = 35, 58


def sized(form, data):
    return struct.pack(form, len(data)) + data


class Handler(socketserver.StreamRequestHandler):
    nonce = None

    def authenticate(self, text):
        nonce = text.split(b",r=")[1].split(b",")[0]
        if not self.nonce:
            self.nonce = nonce + b"server"
            return struct.pack(">hh", 0, -1) + sized(">i", b"r=" + self.nonce + b",s=c2FsdA==,i=4096")
        print("right nonce" if nonce == self.nonce else "wrong nonce", flush=True)
        refusal = b"Authentication failed during authentication due to invalid credentials"
        return struct.pack(">h", AUTHENTICATION_FAILED) + sized(">h", refusal) + sized(">i", b"")

    def handle(self):
        while size := self.rfile.read(4):
            request = self.rfile.read(struct.unpack(">i", size)[0])
            key, version, _, client = struct.unpack_from(">hhih", request)
            if key == API_VERSIONS and version:
                reply = struct.pack(">hi", UNSUPPORTED_VERSION, 0)
            elif key == API_VERSIONS:
                reply = struct.pack(">hi9h", 0, 3, API_VERSIONS, 0, 0, HANDSHAKE, 0, 1, AUTHENTICATE, 0, 0)
            elif key == HANDSHAKE:
                reply = struct.pack(">hi", 0, 1) + sized(">h", b"SCRAM-SHA-256")
            else:
                reply = self.authenticate(request[14 + client:])
            self.wfile.write(sized(">i", request[4:8] + reply))


server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
print(server.server_address[1], flush=True)
server.serve_forever()
