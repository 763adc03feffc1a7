"""Predict structures and their confidence, from sequences, alignments or feature pickles."""

import argparse
import dataclasses

from alphafold_paddle.cli.parsing import add_flag as add
from alphafold_paddle.cli.parsing import at_least, date, device, path, size
from alphafold_paddle.cluster.place import take_place
from alphafold_paddle.config.flags import PRECISIONS
from alphafold_paddle.config.prediction import Prediction
from alphafold_paddle.prediction.targets import find_targets
from alphafold_paddle.runtime import start_paddle

_FIELDS = dataclasses.fields(Prediction)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(**{f.name: f.default for f in _FIELDS if f.default is not dataclasses.MISSING} | {"set": []})
    kinds = "FASTA, an alignment, a folder of alignments, or a features pickle"
    parser.add_argument("inputs", nargs="+", type=path, metavar="INPUT", help=kinds)
    add(parser, "--out", "each input gets a folder in it", path, "DIR", required=True)
    add(parser, "--alignments", "for FASTA records: <name>.a3m or <name>/", path, "DIR")
    add(parser, "--templates", "the structures of the hits among the alignments", path, "DIR")
    add(parser, "--max_template_date", "later entries are not used", date, "DATE")

    model = parser.add_argument_group("the model")
    add(model, "--weights", "a checkpoint, a .npz, a .pdparams or a .safetensors", path, "PATH", required=True)
    model.add_argument("--live", action="store_true", help="take a checkpoint's live weights, and not their average")
    add(model, "--model_name", "a preset or a JSON file, for weights that record none", metavar="NAME")
    add(model, "--set", "override a model.* or data.* key", metavar="KEY=VALUE", action="extend", nargs="+")

    effort = parser.add_argument_group("how hard to try")
    add(effort, "--num_seeds", "models for each input, ranked by pLDDT", at_least(1), "N")
    add(effort, "--seed", "the first", int, "N")
    add(effort, "--num_ensemble", "MSA samples whose representations are averaged", at_least(1), "N")
    add(effort, "--num_recycle", "extra passes; by default the model's", at_least(0), "N")
    add(effort, "--recycle_tolerance", "stop once CA distances change by less, in A", size, "X")

    how = parser.add_argument_group("how to run")
    add(how, "--device", "auto, cpu, gpu or gpu:N", device)
    add(how, "--precision", "of the trunk", choices=PRECISIONS)
    add(how, "--amp_level", "16-bit products (O1), or activations too (O2)", str.upper, choices=("O1", "O2"))
    add(how, "--kernels", "auto takes the fused ones where they work", choices=("auto", "plain", "fused"))
    add(how, "--dap_degree", "the launcher's ranks that share one chain", int, "N")


def run(args: argparse.Namespace) -> None:
    take_place("INFO", distributed=False)
    settings = Prediction(**{field.name: getattr(args, field.name) for field in _FIELDS})
    targets = find_targets(settings)
    start_paddle()
    from alphafold_paddle.prediction.folding import predict_targets

    predict_targets(targets, settings)
