"""The recipe's filters (1.2.5). They look only at records, so changing one parses nothing again."""

from collections import Counter

from alphafold_paddle.config.preparation import Preparation
from alphafold_paddle.data.preparation.tasks import LEFT_OUT, Record, Remark


def filter_reasons(settings: Preparation) -> list[str]:
    return [
        "chains without a resolved residue",
        f"chains at a resolution of {settings.max_resolution:g} A or worse",
        f"chains over {settings.max_one_residue:.0%} of one amino acid",
        f"predictions with a mean pLDDT of {settings.min_mean_plddt:g} or less",
        "chains with the name of another",
    ]


def select(records: list[Record], settings: Preparation, remarks: list[Remark]) -> list[Record]:
    """A chain is counted under the first filter that it fails."""
    kept, names, reasons = [], set[tuple[str, bool]](), filter_reasons(settings)
    for record in records:
        name = record.name, record.mean_plddt is None
        fails = [
            record.resolved == 0,
            (record.resolution or 0) >= settings.max_resolution,
            max(Counter(record.sequence).values()) > settings.max_one_residue * len(record.sequence),
            record.mean_plddt is not None and record.mean_plddt <= settings.min_mean_plddt,
            name in names,
        ]
        if any(fails):
            remarks.append(Remark(LEFT_OUT, reasons[fails.index(True)], record.name))
        else:
            kept.append(record)
            names.add(name)
    return kept


def without_leaks(predictions: list[Record], held_out: list[Record], remarks: list[Remark]) -> list[Record]:
    sequences, reason = {record.sequence for record in held_out}, "predictions of a validation or test sequence"
    remarks += [Remark(LEFT_OUT, reason, record.name) for record in predictions if record.sequence in sequences]
    return [record for record in predictions if record.sequence not in sequences]
