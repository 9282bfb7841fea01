"""Where one scoring's results lie: in a run folder, under its `rescored/`, or in an export."""

from pathlib import Path


class ResultsFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.report = path / "report.json"
        self.rounds_table = path / "rounds.csv"
        self.contributions_table = path / "contributions.csv"
        self.page = path / "report.html"
        self.workbook = path / "report.xlsx"
        self.accuracy_curve = path / "accuracy.png"
        self.loss_curve = path / "loss.png"
        self.record = path / "evidence" / "record.json"
        self.labels = path / "evidence" / "labels.safetensors"
        self.generator = path / "gant" / "generator.safetensors"
        self.test_set = path / "gant" / "test_set.safetensors"

    def logits(self, index: int) -> Path:
        """By a client's place in the report, since a name is never used as a path."""
        return self.path / "evidence" / f"logits-{index + 1}.safetensors"

    @property
    def results(self) -> list[Path]:
        return [self.model, self.report, self.rounds_table, self.contributions_table]

    @property
    def presentation(self) -> list[Path]:
        """These are drawn from the report, and can be drawn again."""
        return [self.page, self.workbook, self.accuracy_curve, self.loss_curve]

    @property
    def confidential(self) -> list[Path]:
        """These give the shared samples away."""
        return [self.generator, self.test_set]

    def name_of(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()
