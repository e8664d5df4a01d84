"""Rejects a single-valued flag that is repeated with another value, where argparse would keep only the last."""

import argparse
from typing import Any

from ensemble_kd_jax.errors import UserError


def require_single_value(flag: str, first_value: object, value: object) -> None:
    if value != first_value:
        raise UserError(f"{flag} takes one value, but is given twice: '{first_value}' and '{value}'. Give it once.")


class StoreOnce(argparse.Action):
    """Replaces argparse's `store` action."""

    # A parser can be reused, and has a new namespace for each command line.
    _namespace: argparse.Namespace | None = None

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        if flag and namespace is self._namespace:
            require_single_value(flag, getattr(namespace, self.dest), values)
        self._namespace = namespace
        setattr(namespace, self.dest, values)
