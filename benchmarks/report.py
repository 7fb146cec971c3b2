"""Printing Markdown tables a row at a time."""


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def table(titles, rows):
    print_header(*titles)
    for row in rows:
        print_row(*row)
