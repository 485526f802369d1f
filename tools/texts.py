"""How far a model's reading of a page is from its text."""

import re


def plain(text):
    return " ".join(re.sub(r"<[^<>]*>|\|", " ", text).split())


def edits(found, right):
    """Levenshtein's distance."""
    row = list(range(len(right) + 1))
    for count, letter in enumerate(found, start=1):
        above, row = row, [count]
        for index, wanted in enumerate(right):
            row.append(min(above[index] + (letter != wanted), above[index + 1] + 1, row[index] + 1))
    return row[-1]
