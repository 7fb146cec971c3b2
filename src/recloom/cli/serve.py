"""`recloom serve`."""

import contextlib
import os
import socket
from typing import Annotated

from typer import Argument, Option

from recloom.cli import output
from recloom.errors import UserError, require_extra

_TOKEN, _DRAIN_SECONDS = "RECLOOM_TOKEN", 25


def serve(
    bundle: Annotated[str, Argument(metavar="BUNDLE", help="A bundle, or a --publish folder.")],
    host: Annotated[str, Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="P", min=0, max=65535, help="0 takes a free one.")] = 8000,
    rank_with: Annotated[
        str | None, Option(metavar="RANKER", help="Reorder /recommend with a ranking bundle.")
    ] = None,
    queue: Annotated[
        int, Option(metavar="N", min=1, help="Beyond so many requests at once, answer 503.")
    ] = 128,
) -> None:
    """Answer HTTP requests. If RECLOOM_TOKEN is set, they must bear it."""
    require_extra(
        "recloom serve", "serve", "onnxruntime", "prometheus_client", "starlette", "uvicorn"
    )
    import uvicorn

    from recloom.artifact.mirror import local_copy
    from recloom.data.threads import thread_count
    from recloom.serving import Scorer
    from recloom.serving.http.app import application
    from recloom.serving.http.watching import Watcher

    if (token := os.environ.get(_TOKEN)) == "":
        raise UserError(f"{_TOKEN} is empty. Give it a secret, or unset it.")
    watcher = Watcher(local_copy(bundle), Scorer(rank_with) if rank_with else None, output.note)
    app = application(watcher, token or "", queue, thread_count())
    config = uvicorn.Config(
        app, log_level="warning", lifespan="off", timeout_graceful_shutdown=_DRAIN_SECONDS
    )
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with socket.create_server((host, port), family=family, backlog=config.backlog) as listener:
        # Otherwise a reply's body would wait for its header to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        output.note(f"Listening on http://{shown}:{listener.getsockname()[1]}. See /docs there.")
        # Once it has drained, uvicorn raises the signal again.
        with watcher.watching(), contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
