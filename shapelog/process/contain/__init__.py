"""Keeping a simulated program's made-up numbers away from the user's files and servers.

Its writes land in a private view of the files. Where the kernel allows it, that view is made of
overlays (`view`). Elsewhere Landlock denies the writes, and shapelog carries them out on private
copies (`file_calls`). Its sockets reach only one another (`sockets`), and shapelog fetches its
downloads for it (`relay`).
"""

from shapelog.process.contain.containment import Containment, Writes

__all__ = ["Containment", "Writes"]
