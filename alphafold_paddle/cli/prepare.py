"""Make a dataset for `train` from folders of structures and alignments, a manifest, or a HelixFold dataset."""

import argparse
import dataclasses
import json
import shlex
from typing import Any

from alphafold_paddle.cli.parsing import add_flag as add
from alphafold_paddle.cli.parsing import at_least, date, path, positive_number, size
from alphafold_paddle.config.preparation import Preparation
from alphafold_paddle.data.preparation.build import Summary, prepare
from alphafold_paddle.data.preparation.manifest import COLUMNS
from alphafold_paddle.data.preparation.tasks import LEFT_OUT, NOTE, TEMPLATE, count_remarks, describe_remarks
from alphafold_paddle.terminal import show, start_logging

_FIELDS = dataclasses.fields(Preparation)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(**{field.name: field.default for field in _FIELDS if field.name != "out"})
    what = parser.add_argument_group("what to read")
    add(what, "--structures", "mmCIF and PDB files, flat or in two-letter folders", path, "DIR")
    add(what, "--alignments", "a folder or an a3m for each <entry>_<chain>; without it, single sequences", path, "DIR")
    add(what, "--manifest", f"or a table with the columns {', '.join(COLUMNS)}", path, "CSV")
    add(what, "--data_config", "or a dataset in HelixFold's layout, to convert as it is", path, "JSON")
    add(what, "--distill", "predicted structures, with pLDDT as B-factor", path, "DIR")
    add(what, "--distill_alignments", "their alignments, if not in the same folder", path, "DIR")
    what.add_argument("--single_sequence", action="store_true", help="keep the chains that have no alignment")

    templates = parser.add_argument_group("templates, from .hhr and hmmsearch files among the alignments")
    add(templates, "--templates", "the hits' structures; by default --structures", path, "DIR")
    add(templates, "--max_templates", "kept for each chain; 0 for none", at_least(0), "N")
    add(templates, "--max_template_date", "later entries are dropped", date, "DATE")
    templates.add_argument("--keep_duplicate_templates", action="store_true", help="even the chain itself")

    filters = parser.add_argument_group("filters")
    add(filters, "--max_resolution", "in A; an unknown resolution passes", positive_number, "X")
    add(filters, "--max_one_residue", "the largest share of one amino acid", positive_number, "X")
    add(filters, "--min_mean_plddt", "of a prediction, from 0 to 100", size, "X")

    sets = parser.add_argument_group("sets, which never split a cluster")
    add(sets, "--clusters", "RCSB's cluster file, mmseqs, builtin, or auto: mmseqs if it is on PATH", metavar="HOW")
    for split in ("valid", "test"):
        either = sets.add_mutually_exclusive_group()
        add(either, f"--{split}_size", "a share of the clusters, or from 1 on their number", size, "X")
        add(either, f"--{split}_after", "or the clusters first released after this day", date, "DATE")
    add(sets, "--seed", "of the split by size", int, "N")

    output = parser.add_argument_group("output")
    add(output, "--out", "run again with the same folder to go on, or to add files", path, "DIR", required=True)
    add(output, "--num_workers", "processes; by default one for each core", at_least(1), "N")
    output.add_argument("--json", action="store_true", help="print the summary as one object")


def run(args: argparse.Namespace) -> None:
    start_logging("WARNING", to_stderr=True)
    summary = prepare(Preparation(**{field.name: getattr(args, field.name) for field in _FIELDS}))
    show(json.dumps(_facts(summary)) if args.json else _text(summary))


def _facts(summary: Summary) -> dict[str, Any]:
    counts = count_remarks(summary.remarks)
    sets = {
        name: {
            "chains": sum(map(len, clusters)),
            "clusters": len(clusters),
            "with_templates": sum(record.templates > 0 for members in clusters for record in members),
        }
        for name, clusters in summary.sets.items()
    }
    return {
        "data_config": str(summary.output.config_file),
        "structures": summary.structures,
        "reused": summary.reused,
        "clustering": summary.clustering,
        "sets": sets,
        "left_out": dict.fromkeys(summary.filters, 0) | counts[LEFT_OUT],
        "templates_dropped": counts[TEMPLATE],
        "notes": counts[NOTE],
    }


def _text(summary: Summary) -> str:
    facts = _facts(summary)
    lines = ["Read {structures} structures, {reused} of them in an earlier run. Clusters: {clustering}".format(**facts)]
    for name, counts in facts["sets"].items():
        lines.append(
            "  {0}: {chains} chains in {clusters} clusters, {with_templates} with templates".format(name, **counts)
        )
    unused = [f"0 {reason}" for reason, count in facts["left_out"].items() if not count]
    for kind, title in ((LEFT_OUT, "Left out"), (TEMPLATE, "Template hits dropped"), (NOTE, "Notes")):
        if found := describe_remarks(summary.remarks, kind) + (unused if kind == LEFT_OUT else []):
            lines += [f"{title}:", *(f"  {line}" for line in found)]
    if summary.remarks:
        lines.append(f"Every case is in {summary.output.report_file}")
    if "train" in summary.sets:
        lines.append(f"To train: alphafold-paddle train --data_config {shlex.quote(facts['data_config'])}")
    else:
        lines.append(f"{facts['data_config']} has no training set. Its sets can be named in another data config")
    return "\n".join(lines)
