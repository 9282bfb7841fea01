"""How a result was scored and is to be paid, as its report's settings say."""

from dataclasses import dataclass
from decimal import Decimal

from fedgant.common.documents.report import Report


@dataclass(frozen=True)
class Terms:
    """An older report lacks some of these settings, and a newer one may have others."""

    retrains: bool
    folds: int
    budget: str | None
    currency: str | None
    base: float
    max_share: float | None
    is_private: bool

    @classmethod
    def of(cls, report: Report) -> "Terms":
        scoring = report.settings.get("scoring") or {}
        budget = scoring.get("budget")
        return cls(
            scoring.get("method") == "retraining",
            scoring.get("folds") or 0,
            None if budget is None else f"{Decimal(budget):.2f}",
            scoring.get("currency"),
            scoring.get("base") or 0,
            scoring.get("max_share"),
            bool((report.settings.get("privacy") or {}).get("epsilon")),
        )
