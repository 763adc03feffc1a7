"""Which chains a data config names, and where their files are. Only the lists are read here."""

import functools
import hashlib
import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path

from alphafold_paddle.config.data import ClusteredSet, DataConfig, Distillation, FolderSet
from alphafold_paddle.errors import UserError, listing, reading
from alphafold_paddle.formats.files import read_rows

_FEATURE_FILES = ("features.pkl.gz", "features.pkl")
_EXPERIMENTAL = (".cif", ".cif.gz", ".pdb", ".pdb.gz")
_PREDICTED = (".pdb.gz", ".pdb", ".cif", ".cif.gz")


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    features: Path
    structure: Path
    chain_id: str | None  # None: the file's chain that fits the sequence best


@dataclass
class Source:
    """One set of chains, in clusters."""

    name: str
    clusters: list[list[Entry]] = field(default_factory=list)
    distillation: Distillation | None = None
    dropped: dict[str, list[str]] = field(default_factory=dict)  # reason -> names

    def drop(self, name: str, reason: str) -> None:
        self.dropped.setdefault(reason, []).append(name)

    def describe_dropped(self) -> list[str]:
        return [f"{len(names)} {reason} ({listing(names)})" for reason, names in self.dropped.items()]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the names, their clusters and the filters; not of the files' contents, nor of where they lie."""
        names = [[entry.name for entry in members] for members in self.clusters]
        digest = hashlib.sha256(repr((names, self.distillation)).encode()).hexdigest()
        return f"{sum(map(len, names))} chains, {digest[:16]}"

    def __str__(self) -> str:
        return f"{self.name} {sum(map(len, self.clusters))} chains in {len(self.clusters)} clusters"


@dataclass(frozen=True)
class Dataset:
    train: Source | None
    distill: Source | None
    valid: Source | None
    test: dict[str, Source]

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.train, self.distill, self.valid, *self.test.values()) if source]


def open_dataset(config: DataConfig, max_samples: int | None = None) -> Dataset:
    """Index every set, keeping at most `max_samples` chains of each. A set left empty is an error."""

    def clustered(name: str, settings: ClusteredSet | None) -> Source | None:
        return None if settings is None else finish(_clustered_source(name, settings))

    def finish(source: Source) -> Source:
        if not source.clusters:
            reasons = "; ".join(source.describe_dropped()) or "it lists none"
            raise UserError(f"{config.path}: no chain of the set {source.name!r} can be used: {reasons}")
        if max_samples is not None:
            source.clusters = _first_chains(source.clusters, max_samples)
        return source

    return Dataset(
        train=clustered("train", config.train),
        distill=clustered("distill", config.distill),
        valid=clustered("valid", config.valid),
        test={name: finish(_folder_source(f"test-{name}", folders)) for name, folders in config.test.items()},
    )


def _first_chains(clusters: list[list[Entry]], count: int) -> list[list[Entry]]:
    before = itertools.accumulate(map(len, clusters), initial=0)
    return [members[: count - n] for members, n in zip(clusters, before, strict=False) if n < count]


class _Files:
    """Finds a chain's two files. Folders are listed once: a set may have a million chains."""

    def __init__(self, settings: ClusteredSet | FolderSet, suffixes: tuple[str, ...]) -> None:
        self.settings, self.suffixes = settings, suffixes
        with reading(settings.structure_dir, "the folder"):
            self.structures = {path.name for path in settings.structure_dir.iterdir()}
        with reading(settings.feature_dir, "the folder"), os.scandir(settings.feature_dir) as folder:
            self.feature_folders = {item.name for item in folder if item.is_dir()}

    def entry(self, source: Source, name: str, folder: str, stem: str, chain_id: str | None) -> Entry | None:
        """The chain's entry; or None, with the reason noted in `source`."""
        feature_dir, structure_dir = self.settings.feature_dir, self.settings.structure_dir
        candidates = _FEATURE_FILES if folder in self.feature_folders else ()
        with reading(feature_dir / folder, "the folder"):
            features = next((f for f in candidates if (feature_dir / folder / f).is_file()), None)
        spellings = (case + suffix for case in (stem, stem.lower(), stem.upper()) for suffix in self.suffixes)
        structure = next((file for file in spellings if file in self.structures), None)
        if features is None:
            source.drop(name, f"without {feature_dir}/<id>/{_FEATURE_FILES[0]}")
        elif structure is None:
            source.drop(name, f"without a structure in {structure_dir}")
        else:
            return Entry(name, feature_dir / folder / features, structure_dir / structure, chain_id)
        return None


def _clustered_source(name: str, settings: ClusteredSet) -> Source:
    source = Source(name, distillation=settings.distillation)
    files = _Files(settings, _PREDICTED if settings.distillation else _EXPERIMENTAL)
    sequence_ids = _read_map(settings.protein_map_file)

    def entry(chain: str) -> Entry | None:
        if chain not in sequence_ids:
            source.drop(chain, f"not in {settings.protein_map_file}")
            return None
        stem, underscore, chain_id = chain.rpartition("_")
        if settings.distillation or not underscore:
            return files.entry(source, chain, sequence_ids[chain], chain, None)
        return files.entry(source, chain, sequence_ids[chain], stem, chain_id)

    for _, chains in read_rows(settings.protein_clust_file, "the cluster list"):
        if members := list(filter(None, map(entry, chains))):
            source.clusters.append(members)
    return source


def _folder_source(name: str, settings: FolderSet) -> Source:
    source, files = Source(name), _Files(settings, _PREDICTED)
    for target in sorted(files.feature_folders):
        if not target.startswith(".") and (entry := files.entry(source, target, target, target, None)):
            source.clusters.append([entry])
    return source


def _read_map(path: Path) -> dict[str, str]:
    sequence_ids: dict[str, str] = {}
    for number, words in read_rows(path, "the protein map"):
        if len(words) != 2:
            raise UserError(f"{path}, line {number}: expected a name and a sequence id: {' '.join(words)!r}")
        name, sequence_id = words
        if sequence_ids.setdefault(name, sequence_id) != sequence_id:
            raise UserError(f"{path}, line {number}: {name} already has the id {sequence_ids[name]}")
    return sequence_ids
