"""MCP servers as tools, behind the same gates and in the same journal as any other."""

from sureloop.errors import needs_extra

with needs_extra("mcp"):
    from sureloop.mcp.config import from_file
    from sureloop.mcp.serve import as_server
    from sureloop.mcp.toolset import Server

__all__ = ["Server", "as_server", "from_file"]
