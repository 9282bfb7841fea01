"""Signing for clients what the coordinator has stored."""

from collections.abc import Iterator

from fedgant.common.documents.statement import REPORT, TERMS, Subject
from fedgant.server.access.signing import Signer, report_sha256
from fedgant.server.live.ledger import Ledger
from fedgant.server.logic.acknowledgements import Acknowledgements


class Statements:
    """It learns of a submission only from the ledger, so it can sign nothing that is not stored."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._signer = signer = Signer.of(ledger.folder, ledger.state.charter)
        self._taken = Acknowledgements(*ledger.folder.store.read())
        ledger.observers.append(self._taken.observe)
        self.on_terms = signer.sign(TERMS, signer.terms_sha256)

    def on(self, subject: Subject) -> str:
        """The statement on what has been taken, which need not be what was last sent, or none."""
        digest = self._taken.latest.get(subject)
        return "" if digest is None else self._signer.sign(subject, digest)

    def all_for(self, name: str) -> Iterator[str]:
        yield from (
            self._signer.sign(*taken) for taken in self._taken.of("") + self._taken.of(name)
        )
        if (state := self._ledger.state).scores:
            yield self._signer.sign(REPORT, report_sha256(self._ledger.folder, state))
