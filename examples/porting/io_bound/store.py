"""A feature store that takes 20 ms to answer. It prints its port."""

import random
import socketserver
import time


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        user = int(self.rfile.readline())
        time.sleep(0.02)
        self.wfile.write(random.Random(user).randbytes(256))


class Store(socketserver.ThreadingTCPServer):
    request_queue_size = 64


with Store(("127.0.0.1", 0), Handler) as store:
    print(store.server_address[1], flush=True)
    store.serve_forever()
