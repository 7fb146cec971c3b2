"""The sizes beyond which a file is more likely damaged than meant, and is refused."""

COLUMNS = 5_000
ROW_BYTES = 4 << 20
LIST_IDS = 100_000
DEPTH = 100  # This counts the lists and objects within each other in a line of JSON.
WHOLE_BYTES = 256 << 20  # This is for a JSON document or a sheet, which are read whole.
