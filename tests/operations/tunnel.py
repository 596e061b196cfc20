"""An HTTP CONNECT proxy on loopback that forwards to one local port over a slow link."""

import asyncio
import time
from contextlib import asynccontextmanager, suppress

SEGMENT_BYTES = 1400


async def forward_bytes(reader, writer, bytes_per_s, delay_s):
    """The queue is unbounded, as in a mobile network's deep buffers."""
    queue = asyncio.Queue()

    async def read_segments():
        idle_at = 0
        while segment := await reader.read(SEGMENT_BYTES):
            idle_at = max(idle_at, time.monotonic()) + len(segment) / bytes_per_s
            queue.put_nowait((idle_at + delay_s, segment))
        queue.shutdown()

    async def write_segments():
        while True:
            due_at, segment = await queue.get()
            await asyncio.sleep(due_at - time.monotonic())
            writer.write(segment)

    with suppress(OSError, asyncio.QueueShutDown):
        await asyncio.gather(read_segments(), write_segments())
    queue.shutdown()
    writer.close()


@asynccontextmanager
async def serve_tunnel(target_port, *, bytes_per_s=1e9, delay_s=0):
    """Yield the proxy's port and the list of the request heads that it has received."""
    requests = []

    async def handle_client(reader, writer):
        requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
        target_reader, target_writer = await asyncio.open_connection("127.0.0.1", target_port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(
            forward_bytes(reader, target_writer, bytes_per_s, delay_s),
            forward_bytes(target_reader, writer, bytes_per_s, delay_s),
        )

    server = await asyncio.start_server(handle_client, "127.0.0.1", 0)
    try:
        yield server.sockets[0].getsockname()[1], requests
    finally:
        server.close()
        server.abort_clients()
