"""A set of chains that a program of the user's provides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from alphafold_paddle.errors import UserError
from alphafold_paddle.formats.feature_pickle import RawFeatures, checked_array, parse_features
from alphafold_paddle.formats.prepared import Truth

Chains = Sequence[Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class OwnChain:
    """The contents of a features pickle, with `all_atom_positions`, `all_atom_mask` and perhaps `resolution`."""

    chains: Chains
    index: int

    def inputs(self) -> RawFeatures:
        try:
            return parse_features(self.chains[self.index])
        except ValueError as error:
            raise UserError(f"item {self.index} of the dataset: {error}") from error

    def truth(self, num_res: int) -> Truth:
        item = self.chains[self.index]
        try:
            mask = checked_array(item, "all_atom_mask", num_res, 37).astype(float)
            positions = checked_array(item, "all_atom_positions", num_res, 37, 3) * mask[..., None]
        except ValueError as error:
            raise UserError(f"item {self.index} of the dataset: {error}") from error
        return Truth(positions, mask, float(np.ravel(item.get("resolution", 0))[0]))
