"""Entropic optimal transport between point clouds."""

from tmjax.ot.costs import PNorm
from tmjax.ot.losses import Convergence, Transport, monge_gap, sinkhorn, sinkhorn_divergence

__all__ = ["Convergence", "PNorm", "Transport", "monge_gap", "sinkhorn", "sinkhorn_divergence"]
