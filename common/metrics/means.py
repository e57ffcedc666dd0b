"""Running means of per-pixel samples, so that a metric is pooled over frames without storing them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

type SamplesByMetric = Mapping[str, NDArray[Any]]
"""Each metric's per-pixel values. The mean of boolean samples is a fraction."""

_ROOT_MEAN_METRIC = "rmse_mm"
"""Its samples are squared errors."""


class MetricMeans:
    def __init__(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()

    def add_samples(self, samples_by_metric: SamplesByMetric) -> None:
        for metric, samples in samples_by_metric.items():
            is_boolean = samples.dtype == np.bool_
            self._sums[metric] += float(np.count_nonzero(samples) if is_boolean else samples.sum(dtype=np.float64))
            self._counts[metric] += samples.size

    def merge_means(self, other: Self) -> None:
        self._counts.update(other._counts)
        for metric, total in other._sums.items():
            self._sums[metric] += total

    def list_metrics(self) -> list[str]:
        """Return the names of the added metrics, including those without a sample."""
        return list(self._counts)

    def compute_means(self) -> dict[str, float]:
        """Return the value of each metric that has a sample."""
        means = {metric: self._sums[metric] / count for metric, count in self._counts.items() if count}
        if _ROOT_MEAN_METRIC in means:
            means[_ROOT_MEAN_METRIC] **= 0.5
        return means
