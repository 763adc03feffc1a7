"""Protein chains from mmCIF and PDB files, through gemmi."""

import re
from dataclasses import dataclass
from pathlib import Path

import gemmi
import numpy as np

from alphafold_paddle.arrays import Array
from alphafold_paddle.chemistry import atoms, residues
from alphafold_paddle.errors import UserError, listing, reading
from alphafold_paddle.formats.files import read_text

# In order of authority: the reflection limit only stands in where nothing was refined.
_RESOLUTION_TAGS = ("_refine.ls_d_res_high", "_em_3d_reconstruction.resolution", "_reflns.d_resolution_high")
# Force fields' names for protonation states, which relaxed predictions carry.
_PARENTS = {"HID": "HIS", "HIE": "HIS", "HIP": "HIS", "HSD": "HIS", "HSE": "HIS", "HSP": "HIS", "CYX": "CYS"}
_PEPTIDES = (gemmi.PolymerType.PeptideL, gemmi.PolymerType.PeptideD)

# The atoms that are kept: a residue type's own, OXT, and the backbone of an unknown type.
_KEPT_ATOMS = atoms.ATOM37_MASK.copy()
_KEPT_ATOMS[:, atoms.ATOM37_SLOT["OXT"]] = 1
_KEPT_ATOMS[residues.UNKNOWN, [atoms.N, atoms.CA, atoms.C, atoms.CB37, atoms.O37]] = 1


@dataclass(frozen=True)
class Chain:
    """A chain of the first model, indexed by SEQRES position or, without one, by resolved residue."""

    sequence: str
    numbers: Array  # [N_res] SEQRES positions from 1, or else the file's residue numbers
    positions: Array  # [N_res, 37, 3]
    mask: Array  # [N_res, 37]
    b_factors: Array  # [N_res, 37]


class Structure:
    """One file. Chains go by the author's ids, and are converted only when asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path, "the structure"):
            self._structure, self.resolution = _parse(read_text(path))
            if len(self._structure) == 0 or self._structure[0].count_atom_sites() == 0:
                raise ValueError("it holds no atoms")
            self._structure.setup_entities()
        modified = {residue.res_id.name: residue.parent_comp_id for residue in self._structure.mod_residues}
        self._parents = modified | _PARENTS

    @property
    def chain_ids(self) -> list[str]:
        """The protein chains, in the file's order."""
        chains = self._structure[0]
        return [chain.name for chain in chains if chain.get_polymer().check_polymer_type() in _PEPTIDES]

    def chain(self, chain_id: str) -> Chain:
        if chain_id not in self.chain_ids:
            found = listing(map(repr, self.chain_ids)) or "none"
            raise UserError(f"{self.path} has no protein chain {chain_id!r}; its author chains: {found}")
        aatype, numbers, placed = self._place_residues(self._structure[0][chain_id].get_polymer())
        table = np.zeros((len(aatype), 37, 5))
        for index, residue in placed.items():
            table[index] = _atom_table(residue)
        table *= _KEPT_ATOMS[aatype][..., None]
        if not np.isfinite(table).all():
            raise UserError(f"{self.path}: chain {chain_id!r} has coordinates that are not numbers")
        _name_arginine_tips(table, aatype)
        return Chain(residues.decode(aatype), numbers, table[..., :3], table[..., 3], table[..., 4])

    def _place_residues(self, polymer: gemmi.ResidueSpan) -> tuple[Array, Array, dict[int, gemmi.Residue]]:
        """The chain's residue types and numbers, and its resolved residues by index."""
        entity = self._structure.get_entity_of(polymer)
        names = [gemmi.Entity.first_mon(name) for name in entity.full_sequence] if entity else []
        if names:
            self._structure.assign_label_seq_id()  # PDB files: align the residues to SEQRES
        placed: dict[int, gemmi.Residue] = {}
        if names and all(1 <= (residue.label_seq or 0) <= len(names) for residue in polymer):
            numbers = np.arange(1, len(names) + 1)
            for residue in polymer:
                index = (residue.label_seq or 0) - 1
                # Where a position has several monomers, the one that the sequence names wins.
                if index not in placed or residue.name == names[index]:
                    placed[index] = residue
        else:
            placed = dict(enumerate(polymer.first_conformer()))
            names = [residue.name for residue in placed.values()]
            numbers = np.array([residue.seqid.num or 0 for residue in placed.values()])
        return residues.encode("".join(map(self._letter, names))), numbers, placed

    def _letter(self, name: str) -> str:
        """A modified residue counts as its parent; a cap or an unknown one is X."""
        for candidate in (name, self._parents.get(name, name)):
            known = gemmi.find_tabulated_residue(candidate)
            if known and known.is_amino_acid() and known.one_letter_code.upper() in residues.LETTERS:
                return known.one_letter_code.upper()
        return "X"


def _parse(text: str) -> tuple[gemmi.Structure, float | None]:
    """The structure and its resolution. The format is told from the content."""
    if not re.search(r"^\s*data_", text, re.MULTILINE | re.IGNORECASE):
        # A no-break space, as text pasted from a page has, takes two bytes and would shift the columns.
        structure = gemmi.read_pdb_string(text.replace("\N{NO-BREAK SPACE}", " "))
        structure.merge_chain_parts()
        return structure, structure.resolution or None
    block = gemmi.cif.read_string(text)[0]
    structure = gemmi.make_structure_from_block(block)
    structure.merge_chain_parts()
    values = (gemmi.cif.as_number(value) for tag in _RESOLUTION_TAGS for value in block.find_values(tag))
    return structure, next((value for value in values if value > 0), None)


def _atom_table(residue: gemmi.Residue) -> Array:
    """[37, 5]: x, y, z, present, B-factor. Of an atom's alternative locations, the most occupied wins."""
    table, occupancy = np.zeros((37, 5)), [-1.0] * 37
    for atom in residue:
        slot = atoms.ATOM37_SLOT.get("SD" if (residue.name, atom.name) == ("MSE", "SE") else atom.name)
        if slot is not None and atom.occ > occupancy[slot]:
            occupancy[slot] = atom.occ
            table[slot] = (*atom.pos.tolist(), 1, atom.b_iso)
    return table


def _name_arginine_tips(table: Array, aatype: Array) -> None:
    """By convention NH1 is the nitrogen nearer to CD; exchange the two where a file disagrees."""
    cd, nh1, nh2 = (table[:, atoms.ATOM37_SLOT[name]] for name in ("CD", "NH1", "NH2"))
    to_nh1, to_nh2 = (np.linalg.norm((tip - cd)[:, :3], axis=-1) for tip in (nh1, nh2))
    swap = (aatype == residues.ARGININE) & (cd[:, 3] * nh1[:, 3] * nh2[:, 3] > 0) & (to_nh1 > to_nh2)
    nh1[swap], nh2[swap] = nh2[swap], nh1[swap]
