"""How large a user's file may be. Each limit lies well above the largest that the public databases hold."""

MAX_BYTES = 2**31  # of a file, on disk or decompressed; the largest wwPDB entry has 0.5 GB
MAX_RESIDUES = 40_000  # of a chain; titin has 35,000
MAX_MSA_ROWS = 2_000_000
MAX_MSA_CELLS = 2**30  # rows times columns


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it has over {limit:,} {what}, which is the limit")
