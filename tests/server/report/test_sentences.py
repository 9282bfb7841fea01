"""`verify` refuses a warning in words that it does not know, so released words must stay known."""

import inspect

from fedgant.common.files import sha256
from fedgant.server.report.sentences import SENTENCES

PARAMETERS = {
    "others": ["a", "b"],
    "sizes": {"cat": 1, "dog": 2},
    "evidence": "private",
    **dict.fromkeys(["participation", "weight", "accuracy", "best", "worst", "probability"], 0.25),
}
RELEASED = {
    "audition-rejected": "60b0fbd1",
    "audition-missed": "83e9e742",
    "audition-not-converged": "6d013a82",
    "rounds-not-credited": "6e2e5f33",
    "weight-capped": "2e5d520a",
    "same-images": "2dcdc4bd",
    "samples-unlike-data": "157ddf2c",
    "unofficial": "7256adaa",
    "stopped-early": "24b1c2b2",
    "stopped-by-operator": "f508b99b",
    "large-diffs-kept": "0cae83c2",
    "no-auditions": "f0e0a39b",
    "no-shares": "447a5276",
    "weak-joint-model": "c3df85fb",
    "weak-auditions": "27f47991",
    "test-set-too-weak": "ff0e546d",
    "test-set-too-easy": "9997996f",
    "intervals-overlap": "f57bd9e4",
    "head-start": "13fb13dc",
    "classes-not-generated": "305c4a2d",
    "classes-not-recognised": "d9e5e4d4",
}


def words_of(code):
    words = SENTENCES[code]
    return words(**{name: PARAMETERS.get(name, 2) for name in inspect.signature(words).parameters})


def test_a_released_sentence_is_never_edited():
    """To reword one, add the new words to `_REWORDED` in sentences.py."""
    assert {code: sha256(words_of(code).encode())[:8] for code in RELEASED} == RELEASED
