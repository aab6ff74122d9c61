"""Let a language model continue a few of the texts to forget, for a simulation's report."""

from typing import Any, cast

from clients.data.samples import PROMPT, TEXT
from clients.local.evaluator import Evaluation, SiteProbe
from clients.local.language_model import LanguageModel

MOST_TOKENS = 20


class Continuations(SiteProbe):
    """Sends text, so only a simulated client may have this probe."""

    def measure(self, evaluation: Evaluation) -> dict[str, Any]:
        shown = self.site.train[evaluation.members.forget][: evaluation.order.continuations]
        model = cast(LanguageModel, evaluation.evaluator.model).eval()
        found = (model.continuation(s[PROMPT], s[TEXT], MOST_TOKENS) for s in shown.inputs())
        return {"continuations": tuple(found)}
