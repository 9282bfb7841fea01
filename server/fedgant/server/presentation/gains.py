"""Who gained: each client's own model against the joint one, on its own held-out images."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from fedgant.common.documents.evaluation import Evaluation, Interval, SiteEvaluation
from fedgant.common.documents.report import Report
from fedgant.common.documents.status import ClientStatus
from fedgant.common.text import counted
from fedgant.server.presentation.terms import Terms

Verdict = Literal["Gained", "Lost", "Could be chance", "Cannot tell", "Not tested"]


@dataclass(frozen=True)
class Gain:
    """One client's figures, in the run's metric."""

    name: str
    alone: float | None
    joint: float | None
    gain: float | None
    interval: Interval | None = None
    joint_interval: Interval | None = None
    images: int | None = None
    groups: int | None = None
    balanced_alone: float | None = None
    balanced_joint: float | None = None
    """The balanced accuracy, whatever the run's metric."""

    @classmethod
    def of(cls, name: str, site: SiteEvaluation, metric: str) -> "Gain":
        either = site.joint or site.alone
        return cls(
            name,
            site.alone.value(metric) if site.alone else None,
            site.joint.value(metric) if site.joint else None,
            site.gain,
            site.gain_interval,
            site.joint.interval(metric) if site.joint else None,
            either.images if either else None,
            either.groups if either else None,
            site.alone.balanced_accuracy if site.alone else None,
            site.joint.balanced_accuracy if site.joint else None,
        )

    @property
    def verdict(self) -> Verdict:
        if self.gain is None or self.interval is None:
            return "Cannot tell" if self.images else "Not tested"
        low, high = self.interval
        return "Gained" if low > 0 else "Lost" if high < 0 else "Could be chance"


@dataclass(frozen=True)
class Gains:
    """All clients' figures, with the largest gain first and unknown ones last."""

    sites: list[Gain]

    @classmethod
    def of(cls, evaluation: Evaluation) -> "Gains":
        sites = (Gain.of(name, site, evaluation.metric) for name, site in evaluation.sites.items())
        return cls._ranked(sites)

    @classmethod
    def in_status(cls, clients: Iterable[ClientStatus]) -> "Gains":
        """A status has no intervals."""
        sites = []
        for client in clients:
            alone, joint = client.alone, client.joint
            gain = None if alone is None or joint is None else joint - alone
            sites.append(Gain(client.name, alone, joint, gain))
        return cls._ranked(sites)

    @classmethod
    def _ranked(cls, sites: Iterable[Gain]) -> "Gains":
        return cls(sorted(sites, key=lambda site: (site.gain is None, -(site.gain or 0))))

    @staticmethod
    def caveat(report: Report) -> str | None:
        """What flatters the gains, in a run that is private or whose clients share samples."""
        if Terms.of(report).is_private:
            return (
                "These figures are noisy, and the intervals allow for that. A client's own model "
                "was trained with noise too, so the gains say nothing about a model that it could "
                "train for itself without any."
            )
        scoring = report.settings.get("scoring")
        if not (isinstance(scoring, dict) and scoring.get("evidence") in ("samples", "any")):
            return None
        return (
            "These gains are on the high side. A client's own model did not train on the samples "
            "that it shared for scoring, which matters most for a rare class."
        )

    @property
    def compared(self) -> list[Gain]:
        return [site for site in self.sites if None not in (site.alone, site.joint, site.gain)]

    @property
    def means(self) -> tuple[float, float]:
        """Alone and jointly, over the clients that have both figures."""
        sites = self.compared
        return fmean(site.alone or 0 for site in sites), fmean(site.joint or 0 for site in sites)

    @property
    def span(self) -> tuple[float, float]:
        """The range that holds zero, and every gain and interval."""
        ends = [0, *(end for s in self.compared for end in (s.gain or 0, *(s.interval or ())))]
        return (min(ends), max(ends)) if any(ends) else (-1, 1)

    @property
    def summary(self) -> str:
        """How many gained, in words."""
        counts = Counter(site.verdict for site in self.sites)
        sentences = []
        if gained := counts["Gained"]:
            sentences += [f"{gained:,} of {counted(len(self.sites), 'client')} clearly gained."]
        else:
            sentences += ["No client clearly gained."]
        if lost := counts["Lost"]:
            sentences += [f"{lost:,} did clearly better alone."]
        if unsure := counts["Could be chance"]:
            sentences += [f"For {unsure:,}, the difference could be chance."]
        if unknown := counts["Cannot tell"] + counts["Not tested"]:
            sentences += [f"For {unknown:,}, there is too little to tell by."]
        return " ".join(sentences)
