"""A finished run's result, with all that qualifies it."""

from dataclasses import dataclass
from typing import Any

from fedgant.cli.dashboard.view import Page, View
from fedgant.common.documents.report import ClientResult, Report
from fedgant.common.documents.status import Contribution, RunStatus
from fedgant.server.presentation.quality import Quality
from fedgant.server.presentation.ranking import Ranking

PAGE_SIZE = 25


@dataclass(frozen=True)
class Shares:
    quality: Quality | None
    """From the report. The status has the model's figure, but not its interval."""
    ranking: Ranking
    page: Page[ClientResult]

    @classmethod
    def of(cls, status: RunStatus, report: Report | None, view: View) -> "Shares":
        ranking = Ranking.of([*map(_as_result, status.contributions)])
        quality = Quality.of(report) if report else None
        return cls(quality, ranking, Page.of(ranking.ranked, view.shares, PAGE_SIZE))


def _as_result(entry: Contribution) -> ClientResult:
    """The report's form of it, as far as the ranking reads that."""
    intervals: dict[str, Any] = {
        key: ends if len(ends := getattr(entry, key)) == 2 else None
        for key in ("share_interval", "payout_interval")
    }
    return ClientResult.model_construct(**vars(entry) | intervals)
