"""What a table is, and the memory that holds its rows."""
