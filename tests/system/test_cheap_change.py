"""A later release, made by editing a copy of the source, still verifies what this one wrote.

Each edit is a declaration alone: no format number, no list of keys and no new sample folder.
"""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from fedgant.common.files import sha256
from fedgant.common.plan import Plan
from support import REPOSITORY
from support.commands import QUICK, flags
from support.reports import released

ROOTS = ("proto", "common", "server", "client", "cli")
SETTING = '    added: int = 3\n    """A new setting."""\n'
FIELD = "    added: float | None = None\n"
METRIC = 'METRICS = (ACCURACY, LOSS, Metric("added", _accuracy, is_fraction=True))'
REWORDING = '_REWORDED.append(("audition-not-converged", lambda epochs: "In other words"))\n'
DECLARED_AFTER = {
    "common/fedgant/common/config/settings.py": {
        f"class {section}Settings(Section):\n": SETTING
        for section in ("", "Federation", "Training", "Compression", "Audition", "Scoring")
    },
    "common/fedgant/common/plan.py": {"    shape: tuple[int, int, int]\n": SETTING},
    "common/fedgant/common/documents/report.py": {
        "    rounds_faked: int | None = None\n": "    added: float = 0.5\n",
        "    near_copies: int | None = None\n": FIELD,
    },
    "common/fedgant/common/documents/status.py": {"    bytes_down: int = 0\n": FIELD},
    "common/fedgant/common/documents/receipt.py": {"    terms_sha256: str\n": FIELD},
    "common/fedgant/common/metrics.py": {"METRICS = (ACCURACY, LOSS)\n": f"{METRIC}\n"},
    "server/fedgant/server/logic/events.py": {"    norm: float\n": FIELD},
    "server/fedgant/server/report/sentences.py": {
        "_REWORDED: list[tuple[str, Callable[..., str]]] = []\n": REWORDING
    },
}
# As earlier releases state them, and so as the receipts of a resumed run hold them.
FORMAT_1_TERMS = "eac5a3c7354d69220a38dc75dff642d63b1bc9b9851939af8581951ab8822f3e"
LATER_RELEASE = """
    import json, sys
    from pathlib import Path
    from fedgant.cli.verify import verify_folder
    from fedgant.common.config.reference import markdown_table
    from fedgant.common.documents.report import Notice
    from fedgant.server.logic.terms import terms_of
    from fedgant.server.report.sentences import sentence
    from fedgant.server.storage.folders import RunFolder

    for path in map(Path, sys.argv[1:]):
        verify_folder(path, [path / "clients" / "1"], None)
    plan = RunFolder(path).store.load().charter.plan
    terms = terms_of(RunFolder(Path("1/unfinished")).store.load().charter)
    words = sentence(Notice.of("audition-not-converged", epochs=1))
    Path("found.json").write_text(json.dumps([plan.to_wire(), terms, markdown_table(), words]))
"""


def edit_a_copy():
    for root in ROOTS:
        shutil.copytree(REPOSITORY / root, root)
    for file, additions in DECLARED_AFTER.items():
        source = Path(file).read_text()
        for line, addition in additions.items():
            assert source.count(line) == 1, line
            source = source.replace(line, line + addition)
        Path(file).write_text(source)
    return os.environ | {"PYTHONPATH": os.pathsep.join(ROOTS)}


def test_new_settings_fields_metrics_and_wording_leave_old_results_verifying(launch):
    launch("run", "--out=today", "--workers=1", *flags(QUICK)).finish()
    folders = [released(version, Path(str(version))) / "finished" for version in range(1, 6)]
    command = [sys.executable, "-c", textwrap.dedent(LATER_RELEASE), *folders[1:], "today"]
    output = subprocess.check_output(command, env=edit_a_copy(), text=True)
    assert output.count("\nVerified") == output.count("The receipt of shard-1 agrees") == 5
    plan, terms, reference, words = json.loads(Path("found.json").read_text())
    assert words == "In other words"
    assert all("did not near" in Path(f, "report.json").read_text() for f in folders[1:])
    # Today's clients refuse a key that they do not know.
    assert Plan.model_validate_json(plan).training.epochs == 2
    assert sha256(terms.encode()) == FORMAT_1_TERMS
    assert "| `scoring.added` | `3` | A new setting. |" in reference
