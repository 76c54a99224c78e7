"""What an adapter for another client library or server is built from. Provisional: it may still change."""

from hedgerow.adapter.server import *  # noqa: F403
