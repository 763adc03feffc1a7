"""What a collective costs each rank, for counting and for planning."""


def exchanged_bytes(kind: str, given: int, ranks: int) -> int:
    """For a rank that hands in so many bytes: those that it sends in a ring, or receives in a broadcast."""
    others = ranks - 1
    return {
        "all_reduce": 2 * others * given // ranks,
        "all_gather": others * given,
        "reduce_scatter": others * given // ranks,
        "all_to_all": others * given // ranks,
        "broadcast": given * (others > 0),
    }[kind]
