"""Report sections, made from the rows of predictions.jsonl."""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from utils.publish.sections import Curves, Section, Table
from utils.types import JsonObject


class _Document(NamedTuple):
    text: str
    score: float
    merit: int  # its grade, or else its clicks


class _Mistake(NamedTuple):
    """A line of the table: a query whose best document is not ranked first."""

    query: str
    rank_of_best: int
    best_text: str
    best_merit: int
    first_text: str
    first_merit: int


def worst_queries(rows: list[JsonObject], most: int = 50) -> list[Section]:
    """Those whose best document is ranked lowest. Best means the highest grade, or else the most clicks."""
    graded = any("grade" in row for row in rows)
    if not graded and not any("click" in row for row in rows):
        return []

    rows_by_query = defaultdict(list)
    for row in rows:
        rows_by_query[row["query"]].append(row)

    mistakes = []
    for query, query_rows in rows_by_query.items():
        ranked = _ranked_documents(query_rows, graded)
        first = ranked[0]
        best = max(ranked, key=lambda document: document.merit)
        rank = ranked.index(best) + 1
        if rank > 1:
            mistakes.append(_Mistake(query, rank, best.text, best.merit, first.text, first.merit))
    mistakes.sort(key=lambda mistake: -mistake.rank_of_best)

    merit = "grade" if graded else "clicks"
    columns = ["Query", "Rank of the best", "Best document", f"Its {merit}", "Ranked first", f"Its {merit}"]
    lines = [list(mistake) for mistake in mistakes[:most]]
    note = f"In {len(mistakes)} of {len(rows_by_query)} queries, the first document is not the best by {merit}."
    return [Table("Worst queries", columns, lines, note)]


def _ranked_documents(rows: list[JsonObject], graded: bool) -> list[_Document]:
    """One query's documents, each once however often it was shown, with the highest score first."""
    showings = defaultdict(list)
    for row in rows:
        showings[row["title"], row["abstract"]].append(row)

    documents = []
    for (title, abstract), shown in showings.items():
        score = shown[0]["prediction"]
        documents.append(_Document(title or abstract, score, _merit(shown, graded)))

    # Of two with the same score the worse comes first, so a tie counts against the model.
    return sorted(documents, key=lambda document: (-document.score, document.merit))


def _merit(showings: list[JsonObject], graded: bool) -> int:
    if graded:
        return max(row.get("grade", 0) for row in showings)
    return sum(row.get("click", 0) for row in showings)


def clicks_by_position(rows: list[JsonObject]) -> list[Section]:
    clicks = defaultdict(list)
    for row in rows:
        if "position" in row:
            clicks[row["position"]].append(row["click"])
    if not clicks:
        return []

    rates = [(position, fmean(clicks[position])) for position in sorted(clicks)]
    note = "It falls both because people look less and because the logging ranker put better documents first."
    return [Curves("Click rate by position", "position", {"click rate": rates}, note)]
