"""The steps of a history in which a site changes its table."""

from tests.fugas_app.pipeline.truth import FIRST, all_of, serials
from tests.sites import read_rows, rows_from, write_rows

EDITS = {
    "respell": lambda row, _: row | ({"id": str(int(row["id"]))} if row.get("id") else {}),
    "round": lambda row, _: row | {"b": f"{float(row['b']):.2f}"},
    "rescale": lambda row, _: row | {"c": f"{float(row['c']) + 5:.4f}"},
    "renumber": lambda row, place: row | {"id": f"{place:05}"},
    "unname": lambda row, _: {key: value for key, value in row.items() if key != "id"},
}


class SiteEdits:
    """A part of `History`, for a driver whose sites have tables."""

    def __init__(self):
        self.edited, self.deleted = set(), {site: [] for site in FIRST}
        self.next_place = dict.fromkeys(FIRST, 20)

    def rows(self, site):
        return read_rows(self.driver.sources[site])

    def _rewrite(self, site, change):
        """A list that has not been read yet is only as good as the names in it."""
        states = {client["id"]: client["state"] for client in self.witness.status["clients"]}
        if states[site] != "waiting to read a list":
            self.witness.changed.add(site)
            write_rows(self.driver.sources[site], change(self.rows(site)))

    def edit(self, site, edits):
        # Rows that were accepted as deleted are known again only if they return as they were.
        returned = {row["a"] for row in self.deleted[site]}

        def change(rows):
            for name in edits:
                rows = [r if r["a"] in returned else EDITS[name](r, n) for n, r in enumerate(rows)]
            return [
                {k: v for k, v in r.items() if k != "id" or "unname" not in edits}
                for r in rows[::-1]
            ]

        self.edited.add(site)
        self._rewrite(site, change)
        self.train(1)

    def delete(self, site, forgotten, confirm):
        barred = serials(self.witness.barred())

        def change(rows):
            gone = [row for row in rows if int(row["a"]) in barred] if forgotten else rows[:2]
            if len(rows) - len(gone) < 6:
                return rows
            self.deleted[site] += gone
            return [row for row in rows if row not in gone]

        self._rewrite(site, change)
        if confirm and not {int(row["a"]) for row in self.rows(site)} & barred:
            self.grow(site)  # The new rows could be the deleted ones, edited.
            self.witness.confirmed.add(site)
            self.train(1, confirmed=[site])

    def undelete(self, site):
        if site not in self.edited:
            held = {row["a"] for row in self.rows(site)}
            back = {row["a"]: row for row in self.deleted[site] if row["a"] not in held}
            self._rewrite(site, lambda rows: [*rows, *back.values()])

    def grow(self, site):
        first = FIRST[site] + self.next_place[site]
        self.next_place[site] += 2
        self._rewrite(site, lambda rows: [*rows, *rows_from(first, 2, "id" in rows[0])])

    def return_under_another_id(self, site):
        if all_of(site) <= self.witness.barred():
            alias = site.title() if site in self.witness.changed else "newcomer"
            self.driver.sources[alias] = self.driver.sources[site]
            self.train(1)
            del self.driver.sources[alias]
