"""`privacy.show_class_counts: false`: searching all that a member gets for the others' counts."""

import contextlib
import json
import re
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

import pytest
from google.protobuf.json_format import MessageToJson

from fedgant.cli.purge import purge_folder
from fedgant.cli.score import score_again
from fedgant.cli.verify import export_folder, verify_folder
from fedgant.common.config.loader import load_settings
from fedgant.common.documents.evaluation import Evaluation, Metrics, SiteEvaluation
from fedgant.common.documents.report import Notice, encode_report, read_report
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import file_sha256
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.audit.figures import page_figures
from fedgant.server.logic import events
from fedgant.server.report.build import build_report
from fedgant.server.report.hidden_counts import members_record
from fedgant.server.report.record import read_record
from fedgant.server.report.tables import contributions_table
from fedgant.server.scoring.score import Scores
from fedgant.server.scoring.valuation import Valuation
from fedgant.server.storage.folders import RunFolder
from support.clients import take_part
from support.datasets import write_npz
from support.forgery import editing
from support.wire import OWN_DATA, coordinator

MODEL, RUN, EXPORT = "support.models:linear", RunFolder(Path("run")), Path("handout")
COUNTS = {
    "north": ({"bag": 131, "sneaker": 47}, {"bag": 59, "sneaker": 41}),
    "south": ({"bag": 73, "sneaker": 107, "trouser": 23}, {"bag": 43, "trouser": 61}),
    "west": ({"bag": 83, "sneaker": 79}, {"bag": 37, "sneaker": 53, "trouser": 67}),
}
"""Each site's training and held-out images. No total, and no setting, is one of these primes."""
HIDDEN = {
    "model": MODEL,
    "privacy.show_class_counts": False,
    "scoring.budget": 900,
    "scoring.gant.steps": 2,
    "audition.epochs": 1,
    "evaluation.metric": "balanced-accuracy",
    "evaluation.keep": "best",
}
OWNERS = {"trust": ["north", "west"]}
RUNS = {
    "votes": {
        "federation.clients": 3,
        "scoring.evidence": "samples",
        "training.class_weights": "balanced",
    },
    "masked": {
        "federation.clients": 3,
        "scoring.evidence": "samples",
        "training.class_weights": "balanced",
        "privacy.secure_aggregation": True,
    },
    "retraining": {"federation.clients": 2, "scoring.method": "retraining", "scoring.folds": 2},
}


@pytest.fixture(scope="module", params=RUNS)
def original(request, tmp_path_factory):
    settings = HIDDEN | RUNS[request.param]
    with (
        contextlib.chdir(folder := tmp_path_factory.mktemp(request.param)),
        coordinator(settings) as served,
        ThreadPoolExecutor() as pool,
    ):
        watched = pool.submit(list, served.stub.WatchStatus(pb.WatchStatusRequest(), timeout=90))
        said = [
            pool.submit(
                take_part,
                served.address,
                data=write_npz(f"{name}.npz", (0, 131, 107)[place], **COUNTS[name][0]),
                validation=write_npz(f"{name}-test.npz", 215, **COUNTS[name][1]),
                state=Path("states", name),
                model=MODEL,
                share_samples=True,
                share_models=True,
            )
            for place, name in enumerate([*COUNTS][: settings["federation.clients"]])
        ]
        Path("said.txt").write_text("\n".join(lines.result(120) for lines in said))
        answers = [*watched.result(120), served.stub.GetContributions(pb.GetContributionsRequest())]
        Path("answers.json").write_text("\n".join(map(MessageToJson, answers)))
    with contextlib.chdir(folder):
        export_folder(RUN.path, EXPORT)
    return folder


@pytest.fixture
def receipts(original):
    shutil.copytree(original, ".", dirs_exist_ok=True)
    return sorted(Path("states").iterdir())


def text_of(file):
    if file.suffix == ".html":
        return page_figures(file.read_text()).text
    if file.suffix == ".xlsx":
        with zipfile.ZipFile(file) as book:
            parts = [book.read(name).decode() for name in book.namelist() if name.endswith(".xml")]
        cells = (
            cell for part in parts for cell in re.findall(r"<c [^>]*>.*?</c>|<t>.*?</t>", part)
        )
        return " ".join(re.sub("<.*?>", " ", cell) for cell in cells if 't="s"' not in cell)
    return file.read_text()


def numbers_in(text):
    return {*map(float, re.findall(r"(?<![\w.:,-])\d+(?:\.\d+)?(?:e-\d+)?(?![\w%:-]|\.\d)", text))}


def secrets_of(whole):
    """The counts, and each exact figure on a site's images, from which one can be worked out."""
    report, names = read_report(whole.report), read_record(whole.record).state.clients
    secrets = {count for name in names for counts in COUNTS[name] for count in counts.values()}
    of_sites = {"class_fractions", "class_values_alone", "class_values_without", "gant"}
    figures = [
        *(client.model_dump_json(include=of_sites) for client in report.clients),
        *(site.model_dump_json(include={"alone"}) for site in report.evaluation.sites.values()),
        *(json.dumps([r.train_loss, r.client_accuracy]) for r in report.rounds),
        *re.findall(r'"(?:epoch_losses|base_accuracy)":[^"]*', whole.record.read_text()),
    ]
    if len(names) < 3:
        figures.append(report.evaluation.model_dump_json())
        figures.append(json.dumps([report.value_together, [r.held_out for r in report.rounds]]))
    exact = numbers_in(re.sub("[:,]", " ", " ".join(figures)))
    return secrets | {number for number in exact if number != round(number, 6)}


def found_in(file, secrets):
    text = text_of(file)
    if file.suffix in (".json", ".csv"):
        text = re.sub(r'(?<=["\]]):|,', " ", text)
    return numbers_in(text) & secrets


def test_nothing_that_a_member_gets_has_a_count_or_an_exact_figure_of_a_site(receipts):
    secrets = secrets_of(RUN.whole)
    # The same search finds them where they belong. Only votes take the training counts as such.
    assert {59, 41, 43, 61} < found_in(RUN.whole.report, secrets)
    assert ({131, 47, 73, 107, 23} < found_in(RUN.whole.record, secrets)) == (len(receipts) == 3)
    exported = {file for file in EXPORT.rglob("*") if file.is_file() and file.suffix != ".png"}
    readable = exported - {EXPORT / "model.safetensors"}
    assert {file.name for file in readable} == {
        *("report.json", "report.html", "report.xlsx", "record.json"),
        *("rounds.csv", "contributions.csv", "report.sig"),
    }
    for file in (*readable, Path("answers.json"), *Path("states").glob("*/report.json")):
        assert found_in(file, secrets) == set(), file
    is_masked = read_report(EXPORT).settings["privacy"]["secure_aggregation"]
    assert ("round 1, masked" in (receipts[0] / "sent.log").read_text()) == is_masked
    assert '"classes"' not in Path("answers.json").read_text()

    report = read_report(EXPORT)
    worded = [*report.notes, *(text for c in report.clients for text in (c.reason, *c.flags))]
    assert not re.search("bag|sneaker|trouser", " ".join(worded))
    for client in report.clients:
        assert [key for key, value in client if key.startswith(("class", "gant")) and value] == []
    assert (report.class_cases, report.test_set_sizes, report.evaluation.sites) == (None, None, {})
    assert "not told its class counts" in Path("said.txt").read_text()
    if len(receipts) == 3:
        assert "some-classes-thin" in {note.code for note in report.note_codes}
        assert report.evaluation.pooled.class_images == (139, 94, 128)
        assert report.class_weights == (0.5, 1, 8)
    else:
        assert report.evaluation.pooled is None


@pytest.mark.parametrize("original", ["votes", "retraining"], indirect=True)
def test_members_are_paid_as_the_whole_result_says_and_can_verify_the_rest(receipts, capsys):
    report, whole = read_report(EXPORT), read_report(RUN.whole.report)
    paid = {"name", "share", "share_interval", "payout", "payout_interval", "participation"}
    assert [c.model_dump(include=paid) for c in report.clients] == [
        c.model_dump(include=paid) for c in whole.clients
    ]
    assert sum(float(client.payout) for client in report.clients) == pytest.approx(900)
    assert report.evaluation.round == whole.evaluation.round
    assert RUN.whole.report.parent.stat().st_mode & 0o777 == 0o700

    verify_folder(EXPORT, receipts, None)
    assert "What each member was found to add" in capsys.readouterr().out
    verify_folder(RUN.path, receipts, MODEL)
    output = capsys.readouterr().out
    assert "What each member was found to add" not in output
    assert ("the models give shares within" in output) == (len(receipts) == 3)

    with editing(receipts[0] / "receipt.json") as receipt:
        receipt["samples"] += 1
    with pytest.raises(FedgantError, match="The number of images"):
        verify_folder(EXPORT, receipts, None)
    with editing(receipts[1] / "receipt.json") as receipt:
        receipt["tested"]["final"]["value"] = 0.123
    with pytest.raises(FedgantError, match="on the held-out images of south"):
        verify_folder(RUN.path, receipts[1:], None)


def test_a_later_result_hides_them_too_and_a_purged_folder_verifies(receipts):
    score_again(RUN.path, ["scoring.base=0.5"], None, "cpu")
    (later,) = RUN.rescorings()
    assert read_report(later.whole.report).evaluation == read_report(RUN.whole.report).evaluation
    assert found_in(later.record, secrets_of(RUN.whole)) == set()
    purge_folder(RUN.path, is_dry_run=False)
    verify_folder(RUN.path, receipts, None)


@pytest.mark.parametrize("original", ["votes", "retraining"], indirect=True)
def test_an_auditor_finds_values_that_are_not_those_of_the_evidence(receipts):
    with editing(RUN.record) as record:
        first, second, *_ = record["stated"]["valuation"]["values"]
        first["member"], second["member"] = second["member"], first["member"]
    record, files = read_record(RUN.record), read_report(RUN.report).files
    files["evidence/record.json"] = file_sha256(RUN.record)
    report = build_report(record, None, record.score(None, {}), files)
    RUN.report.write_bytes(encode_report(report))
    RUN.contributions_table.write_bytes(contributions_table(report).encode())
    with pytest.raises(FedgantError, match="is not made of confidential/evidence/record"):
        verify_folder(RUN.path, [], None)


@pytest.mark.parametrize("original", ["votes"], indirect=True)
def test_an_owner_counts_once_in_a_pool_and_no_warning_names_a_class(receipts):
    whole, metrics = read_record(RUN.whole.record), Metrics(images=9, groups=9)
    figures = Evaluation(
        metric="accuracy",
        round=1,
        pooled=metrics,
        sites=dict.fromkeys(COUNTS, SiteEvaluation(joint=metrics)),
        warnings=("The model never finds 'bag' (0 of 6 images found).", "On data.test: poor."),
        notes=("'bag' (6 images) rests on few cases.",),
    )
    settings = load_settings(None, defaults=OWN_DATA | RUNS["votes"] | {"scoring.owners": OWNERS})
    charter = whole.charter.model_copy(update={"settings": settings})
    owned = type(whole)(**dict(whole) | {"evaluation": figures, "charter": charter})
    shown = members_record(owned, Scores(())).evaluation
    assert shown.pooled is None
    assert "6" not in shown.model_dump_json()
    assert "give a warning about this model" in shown.warnings[0]
    assert shown.warnings[1:] == ("On data.test: poor.",)

    notes = Notice.of("classes-swamped", classes=["bag"]), Notice.of("too-few-testers")
    stated = members_record(whole, Scores((), valuation=Valuation("f1", notes=notes))).stated
    assert stated.valuation.notes == (notes[1], Notice.of("some-classes-thin"))


def test_each_field_of_an_event_is_known_to_be_harmless_or_is_taken_out():
    harmless = """
        kind name at seconds ticket_hash samples shard fingerprint afresh evaluates choice setting
        spending file weights round reason fault picked basis threshold model evaluation bytes_down
        inspections sketches corrected server_state publication final fold is_cheap coalitions
        clients lost copying number is_cut_short last_round cause contributions notes report_sha256
        warnings diff size norm base_norm max_rounds values
    """
    taken_out = """
        counts histogram class_groups epoch_losses base_accuracy train_loss client_accuracy sums
        value comparable
    """
    kinds = [*get_args(get_args(events.Event)[0]), events.Diff]
    fields = {field for kind in kinds for field in kind.model_fields}
    advice = "if it is a figure on a site's images, take it out in report/hidden_counts.py"
    assert fields - {*harmless.split(), *taken_out.split()} == set(), advice


@pytest.mark.parametrize("changes", [{}, {"federation.clients": 3, "scoring.owners": OWNERS}])
def test_balanced_weights_are_refused_between_two_members(changes):
    balanced = {"training.class_weights": "balanced", "scoring.evidence": "samples"}
    with pytest.raises(InputError, match="each member could work out the other's class counts"):
        load_settings(None, defaults=OWN_DATA | HIDDEN | balanced | changes)
