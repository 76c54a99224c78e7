"""What an adapter for a client library or a server is built from. Provisional: it may still change."""

from hedgerow.adapter.client import *  # noqa: F403
from hedgerow.adapter.keys import *  # noqa: F403
from hedgerow.adapter.server import *  # noqa: F403
