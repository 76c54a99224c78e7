import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader


class Meters:
    def __init__(self):
        self._reader = InMemoryMetricReader()
        self.provider = MeterProvider([self._reader], shutdown_on_exit=False)

    def scopes(self):
        return self._reader.get_metrics_data().resource_metrics[0].scope_metrics

    def metrics(self):
        return [metric for scope in self.scopes() for metric in scope.metrics]

    def points(self, name):
        return [point for each in self.metrics() if each.name == name for point in each.data.data_points]

    def by(self, name, *labels):
        """A histogram's counts, or another metric's values, summed by one label or by a tuple of several."""
        totals = {}
        for point in self.points(name):
            key = tuple(map(point.attributes.get, labels)) if labels[1:] else point.attributes.get(labels[0])
            totals[key] = totals.get(key, 0) + (point.count if hasattr(point, "count") else point.value)
        return totals


@pytest.fixture
def meters():
    return Meters()
