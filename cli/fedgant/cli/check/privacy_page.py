"""One page for a site's privacy officer: what would leave under a config, and who would see it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import jinja2

from fedgant.cli.check.site import Site
from fedgant.cli.output.terminal import say
from fedgant.client import consent
from fedgant.client.disclosure import Disclosure
from fedgant.client.options import DEFAULT_MAX_EPSILON, ClientOptions
from fedgant.common.config.settings import Settings
from fedgant.common.files import write_atomically
from fedgant.common.plan import Plan
from fedgant.common.privacy.budget import Budget
from fedgant.common.text import printable
from fedgant.common.wire.channel import Destination

DEFAULT_PAGE = Path("fedgant-privacy.html")
_MOST_NAMES = 10


def write_privacy_page(
    target: Path | None, settings: Settings, plan: Plan, sites: Sequence[Site], config: Path | None
) -> None:
    """It is about a site with data of its own, even if the check has tried only a shard."""
    own = [site for site in sites if site.options.data is not None]
    # It is never dialled.
    options = ClientOptions(Destination.parse("127.0.0.1:50051"), data=Path("data"))
    if own:
        options = max(own, key=lambda site: site.options.validation is not None).options
    may_choose = plan.evidence == "any"
    most = replace(options, share_samples=True, max_epsilon=math.inf)
    plan = plan.narrowed(consent.choose_evidence(plan, most))
    if len(own) == 1 and own[0].samples:
        plan = plan.model_copy(update={"samples_per_client": len(own[0].samples)})
    held = len(own[0].images) if len(own) == 1 else None
    disclosure = Disclosure(plan, options, held, metric=settings.evaluation.metric)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedgant.cli.check", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(str(value)),
    )
    page = environment.get_template("privacy_page.html").render(
        date=datetime.now(UTC).date().isoformat(),
        config=config.name if config else None,
        names=[site.name for site in own[:_MOST_NAMES]],
        clients=settings.federation.clients,
        plan=plan,
        privacy=plan.privacy,
        may_choose=may_choose,
        is_validated=options.validation is not None,
        is_limited=bool(options.shareable),
        items=list(disclosure.items()),
        remarks=list(disclosure.remarks()),
        spent={site.name: site.spent for site in own[:_MOST_NAMES] if site.spent},
        flags=" ".join(_flags(plan, options)),
    )
    try:
        write_atomically(target or DEFAULT_PAGE, page.encode())
    except OSError as error:
        if target:
            raise
        # The check itself needs no folder that it can write in.
        say(f"Cannot write {DEFAULT_PAGE} ({error.strerror}). Give --privacy-page FILE.", "yellow")
        return
    say(f"The page for a privacy officer is {target or DEFAULT_PAGE}")


def _flags(plan: Plan, options: ClientOptions) -> Iterator[str]:
    """Those with which a client consents to this page, and refuses a run that protects it less."""
    if plan.evidence == "samples":
        yield "--shareable PATH" if options.shareable else "--share-samples"
        yield f"--max-samples {plan.samples_per_client}"
    if plan.epsilon and (plan.epsilon > DEFAULT_MAX_EPSILON or not plan.privacy.epsilon):
        yield f"--max-epsilon {plan.epsilon}"
    if plan.retraining_folds or consent.has_unmasked_audition(plan):
        yield "--share-models"
    if plan.privacy.epsilon:
        yield f"--require-epsilon {math.ceil(Budget.of(plan).usual_epsilon * 1000 - 1e-6) / 1000:g}"
    if plan.privacy.secure_aggregation:
        yield "--peers FILE"
