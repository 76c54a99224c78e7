"""Which requests an overloaded server refuses.

Nothing is refused until a queue makes requests miss their deadlines. From then on, a caller is refused if it
would need over half its time, which leaves the other half for chance. In front of the handlers the wait can
be measured (`waiting`, `loop`). Inside them it is inferred from latency (`evidence`, `routes`).

Throughout, a request's `allowed` time is the seconds from its arrival to its deadline.
"""
