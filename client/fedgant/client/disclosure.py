"""All that would leave a client under a run's terms, and who would see it.

`join` and `check` print it, and `check` lays the same out for a privacy officer.
"""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from fedgant.client.activity import has_noisy_count
from fedgant.client.consent import sample_batch, shares_scores
from fedgant.client.options import ClientOptions
from fedgant.common.config.settings import AREAS
from fedgant.common.evaluation.fold_reports import blocks_for
from fedgant.common.plan import Plan
from fedgant.common.privacy.gaussian import DELTA
from fedgant.common.privacy.noisy_counts import EDGES
from fedgant.common.text import counted, listed

_WIDTH = 98
_AT_THE_START, _EACH_ROUND = "Once, before round 1", "Each round"
_NOTHING = "Nothing"


@dataclass(frozen=True)
class Item:
    """One thing that the coordinator gets."""

    what: str
    when: str
    for_members: str
    """What the other members get of it."""
    is_noisy: bool = False
    is_masked: bool = False


@dataclass(frozen=True)
class Disclosure:
    """`plan` is narrowed to the client's choice. One that `is_late` has missed the auditions."""

    plan: Plan
    options: ClientOptions
    images_held: int | None
    is_late: bool = False
    metric: str = ""
    rounds: int = 0
    """Their number as amended, if that is known."""

    def lines(self) -> Iterator[str]:
        for item in self.items():
            yield from textwrap.wrap(
                item.what, _WIDTH, initial_indent="  - ", subsequent_indent="    "
            )
        yield from self.remarks()

    def items(self) -> Iterator[Item]:
        yield from self._on_joining()
        yield from self._in_rounds()
        if not self.options.withhold_activity:
            yield self._activity()
        if self._is_testing:
            yield from self._noisy_tests() if self._is_private else self._exact_tests()
        if self.plan.retraining_folds:
            yield from self._for_retraining()
        if not self.is_late:
            yield from self._evidence()

    @property
    def _is_private(self) -> bool:
        return bool(self.plan.privacy.epsilon)

    @property
    def _is_testing(self) -> bool:
        return bool(self.plan.holdout) or self.options.validation is not None

    @property
    def _auditions(self) -> bool:
        return self.plan.evidence != "none" and not self.is_late

    def _if_shown(self, shown: str, otherwise: str = _NOTHING) -> str:
        return shown if self.plan.privacy.show_class_counts else otherwise

    def _on_joining(self) -> Iterator[Item]:
        is_noisy = bool(self._is_private or self.plan.epsilon) and self.options.data is not None
        count = "a noisy count of its images" if is_noisy else "how many images it holds"
        if self._is_private:
            what = f"this client's name, {count}, and its level of noise"
            yield Item(what, "On joining", "The same", is_noisy)
        else:
            what = f"this client's name, {count}, and a hash of them"
            yield Item(what, "On joining", "The name and the count")

    def _in_rounds(self) -> Iterator[Item]:
        is_masked, local = self.plan.privacy.secure_aggregation, self.plan.training.local_layers
        what, seen = "its noisy model changes, in each round", "The joint model"
        if not self._is_private:
            what = "its model changes, training loss and accuracy, in each round"
            seen += self._if_shown(
                f", and {'the mean' if is_masked else 'its'} loss and accuracy", ""
            )
        if is_masked:
            what += " (masked, so that it can read only their sum with two or more other clients')"
        if local:
            what += f" (but never its local layers: {listed(local, 10)})"
        yield Item(what, _EACH_ROUND, seen, self._is_private, is_masked)
        if is_masked:
            what = "for those masks, public keys, signatures and shares of random secrets"
            yield Item(what, _EACH_ROUND, "The keys, the signatures and one share each")

    def _activity(self) -> Item:
        figures = ", its speed, and how far its training has come"
        if has_noisy_count(self.plan):
            figures = ", and how many of its epochs are done"
        return Item(
            f"for the status, the kind of device that it trains on{figures} "
            "(--withhold-activity keeps them here)",
            "Every few seconds",
            "With a client's invite, only the run's time left, which follows from the slowest "
            "client's progress. All of it with a read-only one, or where the coordinator asks "
            "for none",
        )

    def _exact_tests(self) -> Iterator[Item]:
        yield Item(
            "how each model does on its held-out images: the loss, counts of images and patients "
            "by class and answer, and the images' classes in order of score",
            "After each round",
            self._if_shown("Each model's figures, with those counts", "At most the pooled figures"),
        )
        if shares_scores(self.plan, self.options):
            yield Item(
                "for a pooled AUROC, their counts by score. These are fine enough to show single "
                "scores with their classes, though not whose they are (--withhold-scores keeps "
                "them here)",
                "After each round" if self.metric in AREAS else "After the last round",
                "The pooled curves and thresholds",
            )

    def _noisy_tests(self) -> Iterator[Item]:
        plan = self.plan
        models = ["its own model"] * self._auditions + ["each round's model"] * plan.tests_rounds
        yield Item(
            "noisy counts of its held-out images, by class and by right or wrong answer, and of "
            f"their patients, for {listed([*models, 'the final model'])}",
            "Once for each model",
            self._if_shown("Each model's noisy figures", "At most the pooled figures"),
            is_noisy=True,
        )
        is_binary = len(plan.images.classes) == 2 and not plan.images.is_multi_label
        if is_binary and shares_scores(plan, self.options):
            yield Item(
                f"for an AUROC, their noisy counts in {len(EDGES) + 1} fixed ranges of score",
                "Once for each model" if self.metric in AREAS else "After the last round",
                self._if_shown("The noisy AUROC", "At most the pooled figure"),
                is_noisy=True,
            )

    def _for_retraining(self) -> Iterator[Item]:
        plan, after = self.plan, "After the rounds"
        tested = "held-out images" if plan.retraining_folds == 1 else "images"
        counts = self._if_shown("The same, under its name")
        models = "The same models, without its name"
        own = counted(plan.retraining_folds, "noisy model" if self._is_private else "model")
        what = f"for retraining, {own} trained on its data alone"
        yield Item(what, _AT_THE_START, models, self._is_private)
        if self._is_private:
            what = (
                f"noisy counts of right answers on its {tested}, for up to {plan.fold_models:,} "
                "models in each fold"
            )
            yield Item(what, after, counts, is_noisy=True)
            return
        what = "its model changes in each round of each group of members that it is in"
        yield Item(what, after, "Mixtures from which they can be worked out")
        what = (
            f"how many of its {tested} of each class each of the run's models gets right, in "
            f"{blocks_for(len(plan.images.classes))} blocks of images for each fold"
        )
        yield Item(what, after, counts)
        if self.metric in AREAS:
            what = f"for a pooled {self.metric}, those images' counts by class and score"
            yield Item(what, after, counts)

    def _evidence(self) -> Iterator[Item]:
        plan, is_private = self.plan, self._is_private
        if self._auditions:
            what = f"a {'noisy ' * is_private}model trained on its data alone"
            seen = self._if_shown("Its scores, and its answers on generated images", "Its scores")
            yield Item(what, _AT_THE_START, seen, is_private)
        if plan.evidence == "samples":
            yield Item(
                "its count of images in each class", _AT_THE_START, self._if_shown("The same")
            )
            batch = sample_batch(plan, self.images_held)
            what = f"{batch}, and how many patients they show, if known"
            yield Item(what, _AT_THE_START, self._if_shown("Only the numbers of patients"))
        elif plan.epsilon:
            what = "one noisy summary of its images and class counts"
            what += "" if is_private else f" (epsilon {plan.epsilon:g}, delta {DELTA:g})"
            seen = self._if_shown("The noisy class counts") + ", and images made from all summaries"
            yield Item(what, _AT_THE_START, seen, is_noisy=True)
        elif plan.evidence == "none" and plan.needs_class_counts:
            what = "its count of images in each class, for the class weights"
            if is_private:
                what = "a noisy count of its images in each class, to weigh the classes by"
            yield Item(what, _AT_THE_START, self._if_shown("The same", "The weights"), is_private)

    def remarks(self) -> Iterator[str]:
        plan, shows_counts = self.plan, self.plan.privacy.show_class_counts
        yield from self._on_evidence()
        yield self._on_rounds()
        if self._is_private:
            yield (
                "All of that together is differentially private for each image, at epsilon "
                f"{plan.privacy.epsilon:g} and delta {plan.privacy.delta:g}. No image, loss or "
                "hash of its images is sent."
            )
        if plan.privacy.secure_aggregation:
            yield from self._on_masks()
        yield from self._seen_of_a_private_client() if self._is_private else self._seen()
        if not shows_counts:
            yield self._on_hidden_counts()
        if self._is_private:
            return
        if plan.training.scaffold:
            yield (
                "With SCAFFOLD they get a second average of the clients' changes. From the two, a "
                "client can work out the changes of each other one in a run of three."
            )
        if self._is_testing and shows_counts:
            yield (
                "They can also see each model's figures on its held-out images, with the exact "
                "counts of images and patients."
            )
        if plan.retraining_folds:
            yield from self._seen_of_retraining()
        is_cut_from_the_data = plan.holdout and self.options.validation is None
        if plan.epsilon and is_cut_from_the_data and plan.retraining_folds < 2:
            yield (
                f"It holds out about {plan.holdout:.0%} of each class, so those counts nearly give "
                "its true class counts, in spite of the noise."
            )

    def _on_rounds(self) -> str:
        planned = f"The run has {counted(self.rounds or self.plan.rounds, 'round')}"
        if self._is_private:
            return f"{planned}, and this client never does more than {self.plan.rounds:,}."
        if most := self.options.max_rounds:
            return f"{planned}. Its operator can add more, but this client does at most {most:,}."
        return f"{planned}. Its operator can add more, unless --max-rounds sets a limit."

    def _on_evidence(self) -> Iterator[str]:
        plan = self.plan
        if self.is_late and plan.evidence != "none":
            loss = "`gant` score" if plan.retraining_folds else "score and no payout"
            yield (
                "Round 1 has started, so no audition, image or summary is sent. A client that has "
                f"not auditioned already gets no {loss}."
            )
        elif plan.evidence == "any":
            yield "No image or summary is sent" + (
                ", so this client gets no `gant` score. Its share does not need them."
                if plan.retraining_folds
                else ", and no class count. This client is scored on what the others send, which "
                "may not show its kinds of images."
            )
        elif plan.epsilon and not self._is_private:
            yield "No image is sent. Epsilon covers the noisy figures, and nothing else above."

    def _on_masks(self) -> Iterator[str]:
        if self.plan.retraining_folds or self._auditions:
            yield "Only the rounds are masked. The coordinator can read each model trained alone."
        if self.plan.retraining_folds and not self._is_private:
            yield (
                "It can also read each change for retraining, which shows as much as a round's "
                "would."
            )
        if not self._is_private:
            yield (
                "A dishonest coordinator could still work out this client's changes, by comparing "
                "the sums of two rounds. Only privacy.epsilon limits what that shows."
            )
        if self.options.peers:
            yield f"This client masks only with the members in {self.options.peers}."
        else:
            yield (
                "Without --peers, a coordinator that invents the other clients can remove the "
                "masks."
            )

    def _seen(self) -> Iterator[str]:
        plan = self.plan
        if not plan.privacy.show_class_counts:
            yield "The others can see its name, image count and scores, and the joint model."
            return
        seen = {
            "samples": "patient and class counts, scores",
            "private": "noisy class counts, scores",
            "any": "image count, scores",
            "none": "class counts" if plan.balances_classes else "image count",
        }
        own = "image count" if self.is_late else seen[plan.evidence]
        figures = "" if plan.privacy.secure_aggregation else ", losses and accuracies"
        yield f"The others can see its name, {own}{figures}, and the joint model."

    def _seen_of_a_private_client(self) -> Iterator[str]:
        plan = self.plan
        yield (
            "The others can see its name, noisy counts, scores and noise level, and the joint "
            "model."
        )
        has_tests = plan.privacy.show_class_counts and bool(self._is_testing or plan.fold_models)
        seen = ["its tests"] * has_tests
        seen += ["the models trained on its data alone"] * bool(plan.retraining_folds)
        if seen:
            yield f"They also get {listed(seen)}, which are noisy too."

    def _on_hidden_counts(self) -> str:
        pooled = ["the final model's figures on all held-out images together"] * self._is_testing
        pooled += ["class weights that are rounded to powers of two"] * self.plan.needs_class_counts
        totals = f" Among three or more members, they get {listed(pooled)}." if pooled else ""
        return (
            "They are not told its class counts, or any figure on its images, as long as the "
            f"coordinator keeps to the terms.{totals} The models that they get can still hint at "
            "its mix of classes."
        )

    def _seen_of_retraining(self) -> Iterator[str]:
        plan = self.plan
        whose = "held-out images' " * (plan.retraining_folds == 1)
        models = (
            "Every member is sent the models trained on its data alone, and mixtures from which "
            "its changes in a round can be worked out. They come without names, but a member can "
            "often guess those. Such a model can reveal whether an image was trained on, and "
            "something of how it looks."
        )
        if not plan.privacy.show_class_counts:
            yield f"{models} It also shows roughly which classes it was trained on most."
            return
        yield models
        yield (
            "Its counts for retraining are published to all members, under its name, with the "
            f"result. So they learn its {whose}exact class counts"
            f"{', in spite of the noise in its summary' if plan.epsilon and not whose else ''}."
        )
