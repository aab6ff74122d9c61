"""One small driver for each backend. It gives commands, and tells the truth what its sites do.

A world is a way to begin: "plain"; "long" enough for the fast stages of a retraining; with "no
sums"; with "copies" of one site's data at another; from "imported" weights that are clean, though
only the operator can say so; or from "tainted" ones, which have seen every site.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from clients import exact_node, site_mod
from clients.data.site_key import SiteKey
from clients.local.learner import Learner
from clients.local.probes.tracer import Tracer
from clients.local.state_dict import get_arrays
from clients.protocol.instructions import Scope
from clients.protocol.own_app import AUDIT, AUDIT_ACTION, AuditReply, as_record
from fugas_app import Forgettable
from fugas_app.rounds import loop
from fugas_app.store.tensors import write_arrays
from results.local_grid import LocalGrid
from strategies.core.replies import views
from strategies.exact import strategy as exact_strategy
from tests.exact_sites import EXACT
from tests.fugas_app.pipeline.truth import FIRST, name_of
from tests.grids import DeployedGrid
from tests.own_apps import record, values
from tests.sites import LEAN, SMALL, rows_from, watching, write_rows
from tests.support import forget, run


class Driver:
    name: str
    worlds: tuple[str, ...]
    methods: tuple[str | None, ...]

    def __init__(self, folder, world, truth):
        self.folder, self.out, self.world, self.truth = folder, folder / "run", world, truth
        self.away, self.rounds = set(), 8 if world == "long" else 1

    def on_model(self, file, weights):
        """A file of weights has been written."""

    @contextmanager
    def watched(self):
        with ExitStack() as stack:
            for watch in (self.truth.watching(self.out, self.on_model), *self._watches()):
                stack.enter_context(watch)
            yield


class Tables(Driver):
    """Sites with a table each, whose first column is the serial number."""

    settings: dict

    def __init__(self, folder, world, truth):
        super().__init__(folder, world, truth)
        self.sources = {site: folder / site / "data.csv" for site in FIRST}

    def begin(self):
        self.truth.has_copies = self.world == "copies"
        for site, file in self.sources.items():
            is_copy = self.truth.has_copies and site == "south"
            write_rows(file, rows_from(FIRST["north" if is_copy else site], 15))
            file.with_suffix(".key").write_text(SiteKey.simulated(0, site).secret.hex())
        self.train(0)

    def _grid(self):
        online = {site: file for site, file in self.sources.items() if site not in self.away}
        nodes = [
            {"client-id": site, "data": str(file), "tracer-key": str(file.with_suffix(".key"))}
            for site, file in online.items()
        ]
        return DeployedGrid(nodes)

    def forget(self, word=False, **request):
        changes = {"public-weights": True} if word else {}
        forget(self.out, changes, grid=self._grid(), **request)


class Trained(Tables):
    name = "trained"
    worlds = ("plain", "plain", "long", "no sums", "copies", "imported")
    methods = (None, None, None, "retrain", *["fugas-undo"] * 3, *["continue"] * 3)
    methods += ("fugas", "federaser")

    @property
    def _imported(self):
        """It lies beside the histories, which all share the path in their settings."""
        return self.folder.parent / "imported.safetensors"

    def begin(self):
        if self.world == "imported":
            weights = np.random.default_rng(0).normal(0, 0.01, (3, 4)).astype("f4")
            write_arrays(self._imported, {"weight": weights, "bias": weights[:, 0]}, plain=True)
        super().begin()

    def train(self, more, **how):
        self.rounds += more
        settings = LEAN | SMALL["settings"] | {"tracer.strength": 0.1, "train.rounds": self.rounds}
        settings |= {"audit.max-accuracy-drop": 0.05, "record.sums": self.world != "no sums"}
        settings |= {
            "plain": {"recover.rounds": 1},
            "imported": {"weights": str(self._imported)},
        }.get(self.world, {})
        run("train", self.out, settings, self._grid(), **how)

    def on_model(self, file, weights):
        if file.name == "initial.safetensors":  # Unless some round has led to these very weights.
            self.truth.learnt.setdefault(name_of(weights), frozenset())

    def _watches(self):
        truth, fit, play_round = self.truth, Learner.fit, loop._play_round
        learnt, site = set(), []

        def watched_round(strategy, sites, number, parameters, measure):
            learnt.clear()
            learnt.update(truth.learnt[name_of(views(parameters))])
            played = play_round(strategy, sites, number, parameters, measure)
            truth.learnt.setdefault(name_of(views(played[0])), frozenset(learnt))
            return played

        def watched_fit(learner, arrays, *rest):
            site[:] = [learner.site.client]
            learnt.update(truth.learnt.get(name_of(arrays), ()))
            return fit(learner, arrays, *rest)

        def on_batch(serials, _, task):
            learnt.update(samples := {(site[0], serial) for serial in serials})
            if task.part != "forget":
                truth.note_use(samples)

        yield mock.patch.object(loop, "_play_round", watched_round)
        yield mock.patch.object(Learner, "fit", watched_fit)
        yield watching(on_batch)
        yield mock.patch.object(Tracer, "plant", lambda _, samples, part: samples)
        yield mock.patch.object(Tracer, "measure", self._measure)

    def _measure(self, evaluation):
        site, model = evaluation.evaluator.site, name_of(get_arrays(evaluation.evaluator.model))

        def samples(mask):
            return {(site.client, round(row[0])) for row in site.train[mask].inputs().tolist()}

        accuracy = self.truth.accuracy_of(model)
        stays = evaluation.members.keep.any() and accuracy is not None
        found = {"keep": {"x": (10 * accuracy, 10)} if stays else {}, "earlier_traces": {}}
        if evaluation.members.forget.any():
            found["trace"] = self.truth.trace(model, samples(evaluation.members.forget))
        for number, removal in evaluation.order.earlier.items():
            if (mask := site.divide(site.train, Scope(request=removal)).forget).any():
                found["earlier_traces"][number] = self.truth.trace(model, samples(mask), True)
        return found


class Exact(Tables):
    name = "exact"
    worlds = ("plain", "plain", "copies")
    methods = (None,)

    def train(self, more, **how):
        run("train", self.out, EXACT, self._grid(), **how)

    def _watches(self):
        truth, site_sums, solve_head = self.truth, exact_node.site_sums, exact_strategy.solve_head

        def watched_sums(retained, features):
            sums = site_sums(retained, features)
            serials = {round(row[0]) for row in retained.train.inputs().tolist()}
            truth.summed[name_of([sums.gram])] = serials
            return sums

        def watched_solve(sites, sums, *rest):
            head = solve_head(sites, sums, *rest)
            used = {(site, n) for site in sites for n in truth.summed[name_of([sums[site].gram])]}
            truth.learnt[name_of(head.arrays.values())] = frozenset(used)
            return head

        yield mock.patch.object(exact_node, "site_sums", watched_sums)
        yield mock.patch.object(exact_strategy, "solve_head", watched_solve)


class App(Driver):
    """Each site sets its own place in the array "marks", and averaging never clears one."""

    name = "app"
    worlds = ("plain", "plain", "long", "no sums", "imported", "tainted")
    methods = (None, None, "retrain", *["fugas-undo"] * 4)

    def _first(self, seed=0, tainted=False):
        weights = np.random.default_rng(seed).normal(size=(3, 4)).astype("f4")
        return record({"weights": weights, "marks": np.full(len(FIRST), tainted << 40)})

    def begin(self):
        self.train(0)

    def _wrapped(self):
        strategy = FedAvg(min_train_nodes=1, min_evaluate_nodes=1, min_available_nodes=1)
        return Forgettable(strategy, self.out, sums=self.world != "no sums")

    def train(self, more):
        self.rounds += more
        first = self._first(tainted=self.world == "tainted")
        clean = self.world not in ("imported", "tainted")
        self._wrapped().start(self._grid(), first, self.rounds, clean=clean)

    def forget(self, clients, word=False, **request):
        if word:
            request |= (
                {"clean_arrays": self._first(1)} if self.world == "tainted" else {"clean": True}
            )
        self._wrapped().forget(self._grid(), clients, wait=0, **request)

    def on_model(self, file, weights):
        marked = (site for site, mark in zip(FIRST, weights[1], strict=True) if mark)
        self.truth.learnt[name_of(weights)] = frozenset((site, FIRST[site]) for site in marked)

    def _watches(self):
        yield mock.patch("clients.own_app.audit_hook.APPS", {"this app has a hook"})

    def _train(self, site, arrays):
        self.truth.note_use({(site, FIRST[site])})
        marks, aim = arrays["marks"].copy(), np.random.default_rng(FIRST[site]).normal(size=(3, 4))
        marks[list(FIRST).index(site)] = 1 << 40
        trained = record({"weights": ((arrays["weights"] + aim) / 2).astype("f4"), "marks": marks})
        return {"arrays": trained, "metrics": MetricRecord({"num-examples": 10})}

    def _evaluate(self, site, arrays):
        accuracy = self.truth.accuracy_of(name_of(arrays.values()))
        scored = {} if accuracy is None else {"accuracy": float(accuracy)}
        return {"metrics": MetricRecord(scored | {"num-examples": 10})}

    def _audit(self, site, arrays):
        self.on_model(None, weights := list(arrays.values()))
        trace = self.truth.trace(name_of(weights), {(site, FIRST[site])})
        return {AUDIT: as_record(AuditReply(trace=trace))}

    def _grid(self):
        def handler(reply):
            def handle(message, context):
                content = reply(context.node_config["client-id"], values(message.content["arrays"]))
                return Message(RecordDict(content), reply_to=message)

            return handle

        app = ClientApp(mods=[site_mod])
        app.train()(handler(self._train))
        app.evaluate()(handler(self._evaluate))
        app.evaluate(AUDIT_ACTION)(handler(self._audit))
        return LocalGrid(app, [{"client-id": site} for site in FIRST if site not in self.away])
