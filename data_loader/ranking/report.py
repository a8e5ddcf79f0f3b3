"""Report sections, made from the rows of predictions.jsonl."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from utils.publish.sections import Curves, Section, Table


def worst_queries(rows: list[dict[str, Any]], most: int = 50) -> list[Section]:
    """Those whose best document is ranked lowest. Best means the highest grade, or else the most clicks."""
    label = "grade" if any("grade" in row for row in rows) else "click"
    queries: dict[str, dict[tuple[str, str], list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        queries[row["query"]][row["title"], row["abstract"]].append(row)
    table: list[list[Any]] = []
    for query, documents in queries.items():
        merge = max if label == "grade" else sum  # over the showings of one document
        found = [
            (shown[0]["prediction"], merge(row.get(label, 0) for row in shown), title or abstract)
            for (title, abstract), shown in documents.items()
        ]
        ranked = sorted(found, key=lambda document: (-document[0], document[1]))  # a tie counts against the model
        place = max(range(len(ranked)), key=lambda index: ranked[index][1])
        if place:
            table.append([query, place + 1, ranked[place][2], ranked[place][1], ranked[0][2], ranked[0][1]])
    table.sort(key=lambda line: -line[1])
    word = "grade" if label == "grade" else "clicks"
    columns = ["Query", "Rank of the best", "Best document", f"Its {word}", "Ranked first", f"Its {word}"]
    note = f"In {len(table)} of {len(queries)} queries, the first document is not the best by {word}."
    return [Table("Worst queries", columns, table[:most], note)] if any(label in row for row in rows) else []


def clicks_by_position(rows: list[dict[str, Any]]) -> list[Section]:
    clicks = defaultdict(list)
    for row in rows:
        if "position" in row:
            clicks[row["position"]].append(row["click"])
    rates = [(position, fmean(clicks[position])) for position in sorted(clicks)]
    note = "It falls both because people look less and because the logging ranker put better documents first."
    return [Curves("Click rate by position", "position", {"click rate": rates}, note)] if rates else []
