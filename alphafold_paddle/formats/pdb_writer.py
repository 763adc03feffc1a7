"""Writing one chain as a PDB file."""

from pathlib import Path

import gemmi
import numpy as np

from alphafold_paddle.arrays import Array
from alphafold_paddle.chemistry import atoms, residues
from alphafold_paddle.formats.files import replacing


def write_pdb(
    path: Path,
    aatype: Array,
    residue_index: Array,
    positions: Array,
    mask: Array,
    b_factors: Array | None = None,
) -> None:
    """Write atom37 `positions` [N_res, 37, 3] as chain A, with one B-factor a residue, numbered from 1."""
    chain = gemmi.Chain("A")
    for index in np.flatnonzero(mask.any(-1)):
        residue = gemmi.Residue()
        residue.name = (*residues.NAMES, "UNK")[aatype[index]]
        residue.seqid = gemmi.SeqId(int(residue_index[index]) + 1, " ")
        residue.het_flag = "A"
        for slot in np.flatnonzero(mask[index]):
            atom = gemmi.Atom()
            atom.name = atoms.ATOM37_NAMES[slot]
            atom.element = gemmi.Element(atom.name[0])
            atom.pos = gemmi.Position(*positions[index, slot].tolist())
            atom.b_iso = 0.0 if b_factors is None else float(b_factors[index])
            residue.add_atom(atom)
        chain.add_residue(residue)
    structure = gemmi.Structure()
    structure.add_model(gemmi.Model(1)).add_chain(chain)
    structure.setup_entities()
    options = gemmi.PdbWriteOptions(minimal=True, cryst1_record=False, end_record=True)
    with replacing(path, "the structure") as file:
        file.write(structure.make_pdb_string(options).encode())
