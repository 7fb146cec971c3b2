"""Reading a chunk's cells as ids, lists, numbers, times or labels, a whole column at a time."""
