"""What an imported .proto declares about a service's methods."""

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import MethodDescriptor

from hedgerow.adapter import Safety

_LEVELS: dict[int, Safety] = {
    descriptor_pb2.MethodOptions.NO_SIDE_EFFECTS: "read",
    descriptor_pb2.MethodOptions.IDEMPOTENT: "idempotent",
}


def methods_of(service: str) -> dict[str, MethodDescriptor]:
    try:
        return dict(descriptor_pool.Default().FindServiceByName(service).methods_by_name)
    except KeyError:
        return {}


def declared_levels(service: str) -> dict[str, Safety]:
    levels = {name: method.GetOptions().idempotency_level for name, method in methods_of(service).items()}
    return {name: _LEVELS[level] for name, level in levels.items() if level in _LEVELS}
