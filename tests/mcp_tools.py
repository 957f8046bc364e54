"""A real MCP server with one tool. As a script it speaks over stdio, or with a port over HTTP."""

import contextlib
import os
import socket
import subprocess
import sys
import time


class OverHttp:
    def __init__(self):
        from tests.engines import free_port
        from tests.gateways import until

        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self.process = subprocess.Popen([sys.executable, __file__, str(self.port)], stderr=subprocess.DEVNULL)
        until(self._accepts, 60)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _accepts(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True


if __name__ == "__main__":
    from mcp.server import MCPServer

    server = MCPServer("tools")

    @server.tool()
    async def echo(text: str) -> str:
        if text == "hang":
            time.sleep(600)
        if text == "large":
            return "word " * 500_000
        return os._exit(1) if text.endswith("die") else f"echo {text}"

    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
