"""The damaged shards that a run has passed over."""

from dataclasses import dataclass, field

from monge_dist.config.errors import MongeError


class DamagedShard(MongeError):
    def __init__(self, shard: object, fault: str) -> None:
        super().__init__(f"shard {shard} {fault}")
        self.shard, self.fault = str(shard).rpartition("/")[2], fault  # by name, since a set may move


@dataclass
class SkipBudget:
    allowed: int = 0
    skipped: dict[str, str] = field(default_factory=dict)  # each shard's fault

    def spend(self, damage: DamagedShard) -> None:
        """Raises unless the shard may be passed over."""
        if not self.allowed:
            raise damage
        self.skipped.setdefault(damage.shard, damage.fault)
        if len(self.skipped) > self.allowed:
            raise MongeError(f"{damage}; that is more damaged shards than data.skip_budget={self.allowed}")
