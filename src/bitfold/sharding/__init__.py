"""Sharding annotations that do nothing without a mesh, and placement of packed weights."""

from bitfold.sharding.annotations import constrain, constrain_stages, partition_spec
from bitfold.sharding.placement import shard

__all__ = ["constrain", "constrain_stages", "partition_spec", "shard"]
