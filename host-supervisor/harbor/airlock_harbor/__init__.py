"""A Harbor environment for Airlock: `harbor run --env airlock_harbor:AirlockEnvironment`."""

from ._environment import AirlockEnvironment

__all__ = ["AirlockEnvironment"]
