"""Reading a chunk's cells as ids, lists, numbers or times, a whole column at a time."""
