"""Random draws from a population: uniform or weighted, with or without replacement."""

from pairkit.sampling._choice import choice
from pairkit.sampling._distributed import DistributedWeightedSampler
from pairkit.sampling._weighted import AliasTable, WeightedRandomSampler, multinomial

__all__ = ["AliasTable", "DistributedWeightedSampler", "WeightedRandomSampler", "choice", "multinomial"]
