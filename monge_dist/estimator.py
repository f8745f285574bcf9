"""scikit-learn's interface."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from monge_dist.api import fit
from monge_dist.config.errors import MongeError
from monge_dist.data.samples import LEAST_ROWS, MOST_HELD_OUT
from monge_dist.data.tables.arrays import open_object
from monge_dist.data.tables.sheet import Sheet
from monge_dist.data.tables.table import numbered_names

_FLOATS = [np.float64, np.float32]


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except MongeError as error:
        raise ValueError(str(error)) from error


class MongeTransport(TransformerMixin, BaseEstimator):
    """A scikit-learn transformer that moves the distribution of X [N, n] onto that of `target` [M, m].

    Without a `target`, it moves X onto a standard normal distribution. The other parameters are those of `fit`. Every
    column of X is a coordinate. Once it is fitted, `map_` is the `TransportMap`.
    """

    def __init__(
        self,
        target: Any = None,
        cost: Any = "quadratic",
        *,
        settings: Mapping[str, Any] | None = None,
        max_seconds: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.target, self.cost, self.settings = target, cost, settings
        self.max_seconds, self.random_state = max_seconds, random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """The labels `y` are not used."""
        X = validate_data(self, X, dtype=_FLOATS, ensure_min_samples=LEAST_ROWS)
        random, target = check_random_state(self.random_state), self.target
        seed = self.random_state if isinstance(self.random_state, int) else int(random.randint(2**31))
        if target is None:
            target = random.standard_normal((max(len(X), MOST_HELD_OUT), X.shape[1]))
        # With its names, so that the target's columns are matched to them.
        names = getattr(self, "feature_names_in_", None)
        source = open_object(X, "X")
        source = source if names is None else Sheet("X", len(names), list(names), source.read, len(X))
        with _as_value_error():
            transport = fit(source, target, self.cost, seed=seed, max_seconds=self.max_seconds, settings=self.settings)
        self.map_ = deepcopy(transport).double()  # so that a row's result does not depend on its batch
        return self

    def transform(self, X: Any) -> np.ndarray:
        """T(X): [B, n] → [B, m]."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=_FLOATS, reset=False)
        return self.map_(X.astype(np.float64)).numpy().astype(X.dtype)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """[B, m] → [B, n], where the map has an inverse."""
        check_is_fitted(self)
        X = check_array(X, dtype=_FLOATS)
        with _as_value_error():
            return self.map_.inverse(X.astype(np.float64)).numpy().astype(X.dtype)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The target's column names; without any, the input's, or y0, y1 and so on in another dimension."""
        check_is_fitted(self)
        names, about = OneToOneFeatureMixin.get_feature_names_out(self, input_features), self.map_.description
        numbered = numbered_names(about.target_dim)
        return np.asarray(about.target_names or (names if len(names) == about.target_dim else numbered), dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.non_deterministic = self.max_seconds is not None
        return tags
