"""Which requests an overloaded server refuses.

A refusal is justified only by a queue that makes requests miss their deadlines. So nothing is refused until
one request has missed its deadline and another was served slowly: a queue gives both, whereas a hang gives no
slow answers, and a server that is merely busy gives no misses. From then on, a caller is refused if it would
need over half its time, which leaves the other half for chance. In front of the handlers the wait can be
measured (`waiting`, `loop`). Inside them it is inferred by Little's law: where requests queue, latency is
proportional to the number in flight. If fewer in flight prove no quicker, there is no queue (`routes`).

Throughout, a request's `allowed` time is the seconds from its arrival to its deadline.
"""
