"""Samplers that remove a fitted map's remaining bias."""

from tmjax.inference.checks import SamplingWarning
from tmjax.inference.draws import Chains, Draws
from tmjax.inference.hamiltonian import NutsChains, nuts
from tmjax.inference.importance import WeightedDraws, importance_sample
from tmjax.inference.metropolis import MetropolisChains, independence_metropolis
from tmjax.inference.weights import pareto_k

__all__ = [
    "Chains",
    "Draws",
    "MetropolisChains",
    "NutsChains",
    "SamplingWarning",
    "WeightedDraws",
    "importance_sample",
    "independence_metropolis",
    "nuts",
    "pareto_k",
]
