"""The sizes beyond which a file is more likely damaged than meant, and is refused."""

COLUMNS = 5_000
ROW_BYTES = 4 << 20
LIST_IDS = 100_000
