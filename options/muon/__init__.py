"""The optimizer type MuonAdamW."""

from options.muon.optimizer import MuonAdamW

__all__ = ["MuonAdamW"]
