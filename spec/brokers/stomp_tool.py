"""PORT USER PASSWORD DESTINATION ROUTING [COUNT]: reads COUNT messages, or sends those on standard input.

ROUTING is Artemis's routing type, or empty.
"""
import json
import queue
import sys

import stomp

port, user, password, destination, routing, *count = sys.argv[1:]
frames = queue.Queue()


class Listener(stomp.ConnectionListener):
    def on_message(self, frame):
        frames.put(frame)

    on_receipt = on_error = on_message


def next_frame():
    frame = frames.get(timeout=90)
    if frame.cmd == "ERROR":
        sys.exit(frame.body)
    return frame


connection = stomp.Connection12([("127.0.0.1", int(port))], vhost="/", reconnect_attempts_max=1)
connection.set_listener("", Listener())
connection.connect(user, password, wait=True)
if count:
    connection.subscribe(destination, "1", headers={"subscription-type": routing} if routing else {})
    read = [next_frame() for _ in range(int(count[0]))]
    json.dump([{"body": frame.body, "headers": frame.headers} for frame in read], sys.stdout)
else:
    messages = json.load(sys.stdin)
    for index, message in enumerate(messages):
        headers = {**message["headers"], **({"destination-type": routing} if routing else {})}
        connection.send(destination, message["body"], headers=headers, receipt=str(index))
    for _ in messages:
        next_frame()
connection.disconnect()
