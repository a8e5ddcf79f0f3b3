"""Running under Slurm, and under a torchrun that restarts its processes."""

from options.clusters.restarts import rendezvous
from options.clusters.slurm import torchrun_variables

__all__ = ["rendezvous", "torchrun_variables"]
