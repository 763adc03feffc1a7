"""Dealing whole clusters to the training, validation and test sets."""

from alphafold_paddle.config.preparation import Preparation
from alphafold_paddle.data.preparation.clusters import Cluster
from alphafold_paddle.data.preparation.tasks import NOTE, Remark
from alphafold_paddle.errors import UserError, listing
from alphafold_paddle.formats.prepared import make_id

SPLITS = ("train", "valid", "test")


def split_rules(settings: Preparation) -> list[object]:
    """While these stay the same, a chain stays in the set that it was dealt to."""
    return [getattr(settings, name) for name in ("valid_size", "test_size", "valid_after", "test_after", "seed")]


def make_splits(
    clusters: list[Cluster], settings: Preparation, earlier: dict[str, str], remarks: list[Remark]
) -> dict[str, list[Cluster]]:
    """`earlier` is the set of each chain, by name, that the last run dealt."""
    places = [
        _as_told(cluster) or _by_date(cluster, settings, remarks) or _as_before(cluster, earlier)
        for cluster in clusters
    ]
    # The order depends on the seed and the sequences, and not on names or on what else there is.
    free = [index for index, place in enumerate(places) if place is None]
    free.sort(key=lambda index: min(make_id(settings.seed, record.sequence) for record in clusters[index]))
    for split in ("valid", "test"):
        size, date = getattr(settings, f"{split}_size"), getattr(settings, f"{split}_after")
        wanted = 0 if date or size == 0 else max(round(size * len(clusters)), 1) if size < 1 else int(size)
        if size >= 1 and not date and wanted >= len(clusters):
            raise UserError(f"--{split}_size {wanted} leaves none of the {len(clusters)} clusters to train on")
        spare = len(free) - ("train" not in places)  # one stays for training
        for _ in range(min(wanted - places.count(split), spare)):
            places[free.pop()] = split
    return {
        split: [cluster for cluster, place in zip(clusters, places, strict=True) if (place or "train") == split]
        for split in SPLITS
    }


def _as_told(cluster: Cluster) -> str | None:
    told = {record.split: record.name for record in cluster if record.split}
    if len(told) > 1:
        cases = listing(f"{name} in {split}" for split, name in told.items())
        advice = "Move one or, if their sequences differ, name their clusters in it"
        raise UserError(f"the manifest splits a cluster: it puts {cases}. {advice}")
    return next(iter(told), None)


def _by_date(cluster: Cluster, settings: Preparation, remarks: list[Remark]) -> str | None:
    """A cluster is as old as its oldest chain, and one without a date counts as old."""
    cuts = {split: date for split in ("valid", "test") if (date := getattr(settings, f"{split}_after"))}

    def split_of(date: str | None) -> str | None:
        return max((split for split in cuts if (date or "") > cuts[split]), key=cuts.__getitem__, default=None)

    split = split_of(min(record.release_date or "" for record in cluster))
    reason = "later chains that stay with their cluster's oldest"
    remarks += [Remark(NOTE, reason, record.name) for record in cluster if split_of(record.release_date) != split]
    return split


def _as_before(cluster: Cluster, earlier: dict[str, str]) -> str | None:
    """A model may have been trained meanwhile. If a new chain has joined two clusters, training wins."""
    before = {earlier.get(record.name) for record in cluster}
    return next((split for split in SPLITS if split in before), None)
