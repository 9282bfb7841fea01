"""fedgant from Python. These names are all of the public API, and later releases keep them."""

from fedgant.api.final_model import evaluate, predict
from fedgant.api.runs import Coordinator, Result, join, run, serve
from fedgant.cli.predict import Prediction
from fedgant.common.documents.evaluation import Metrics
from fedgant.common.documents.report import ClientResult, ImageFormat, Report, read_report
from fedgant.common.documents.status import RoundStatus
from fedgant.common.errors import FedgantError, InputError

__all__ = [
    "ClientResult",
    "Coordinator",
    "FedgantError",
    "ImageFormat",
    "InputError",
    "Metrics",
    "Prediction",
    "Report",
    "Result",
    "RoundStatus",
    "evaluate",
    "join",
    "predict",
    "read_report",
    "run",
    "serve",
]
