"""Where a worker's compilers keep their work."""

from shapelog.process.workers.client import Server


def empty_compile_caches(server: Server) -> dict[str, str]:
    """An environment in which a compile is timed, and not the loading of an earlier one.

    torch exports these variables itself, so finding one set says nothing of the user's wish.
    """
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(server.scratch / "inductor"),
        "TRITON_CACHE_DIR": str(server.scratch / "triton"),
    }
