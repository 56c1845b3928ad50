"""What is measured on each held-out example, for a fine-tune and for preference tuning."""

from dataclasses import replace

import numpy as np
import torch
from upath import UPath

from xlatune.backends.contract import Job
from xlatune.checkpoint import moved_inputs
from xlatune.config import DPOConfig
from xlatune.data.packing import PackedSequences
from xlatune.errors import RunError, UserError
from xlatune.evaluation.base_and_tuned import Pair
from xlatune.evaluation.summary import Figure, Figures
from xlatune.objectives import preference_losses
from xlatune.objectives.preference import Preference
from xlatune.objectives.preference_data import Labelled
from xlatune.objectives.preference_losses import Answers
from xlatune.training import models
from xlatune.training.engine import Engine
from xlatune.training.host_generation import Side
from xlatune.training.reference import Reference, Stored, Wanted, read_stored
from xlatune.training.scoring import Scores


class OfTokens:
    sides: tuple[Side, ...] = ()  # that it must be taken of, whichever's figures are wanted
    has_teacher = False  # and so a `take_of_teacher`

    def __init__(self, pair: Pair, data: PackedSequences) -> None:
        self._pair, self._scored = pair, [data]
        self._scores: dict[str, list[Scores]] = {}

    def take(self) -> None:
        """Of the pair's present side."""
        pair = self._pair
        pair.put(pair.engine.scorer.shape_for(self._scored))
        self._scores[pair.side] = list(map(pair.engine.scorer.scores, self._scored))
        if not all(np.isfinite(scores.loss).all() for scores in self._scores[pair.side]):
            raise RunError(f"The {pair.side} model's loss is not finite. Try --dtype float32.")

    def figures(self, side: str) -> Figures:
        (scores,) = self._scores[side]
        return {"loss": Figure(scores.loss, scores.tokens), "mean_token_accuracy": Figure(scores.hits, scores.tokens)}


class OfPreferences(OfTokens):
    def __init__(self, pair: Pair, data: PackedSequences, config: DPOConfig, has_reference: bool) -> None:
        super().__init__(pair, data)
        self._has_reference = has_reference
        self._objective, self._config, self._examples = Preference(config), config, data.examples
        sets = self._objective.referred_to(data.examples)
        self._scored = list(map(pair.engine.scorer.packed, sets))
        self._keys = [[example.key for example in one] for one in sets]
        if config.needs_reference and has_reference:
            self._find_reference()

    def _find_reference(self) -> None:
        """The base side's own scores where it is the reference, since those round as the tuned side's do."""
        pair, name, known = self._pair, self._config.ref_model_name_or_path, self._objective.references
        if not name and pair.base_is_the_start:
            self.sides = ("base",)
            return
        folders = [pair.source.parent if pair.is_checkpoint else pair.source]
        stored, wanted = read_stored(folders, None), pair.trained.facts["fingerprints"].get("reference")
        if wanted and stored.model.partition(" ")[0] != wanted:  # a checkpoint may lie in another run's folder
            stored, folders = Stored({}), []
        if all(key in stored.log_probs for keys in self._keys for key in keys):
            known |= stored.log_probs
        elif name:
            self._compute_reference(name, folders)
        else:
            raise UserError(
                "The reference is the model that this run started from, and that cannot be found. Without it, only "
                "the run's own held-out data can be evaluated."
            )

    def _compute_reference(self, name: str, folders: list[UPath]) -> None:
        """A copy of a run may find another in the old place."""
        pair, facts = self._pair, self._pair.trained.facts
        found = moved_inputs.places(facts["settings"]["ref_model_name_or_path"], facts, pair.source)
        problems = []
        for place in found if found[:1] == [name] else [name]:
            config = replace(self._config, ref_model_name_or_path=place)
            shape = pair.engine.scorer.shape_for(self._scored)
            engine = Engine(pair.backend, Job(config, pair.meta_model, self._objective, shape))
            try:
                self._check_reference(place)
                Reference(engine, None).compute(Wanted([self._examples], folders, has_begun=True))
                return
            except UserError as error:
                problems.append(error)
        raise UserError(f"{problems[0]}\nIf the run's reference has moved, give its place as --ref_model_name_or_path.")

    def _check_reference(self, name: str) -> None:
        """If only the stored values have its fingerprint, `Reference` checks that."""
        pair = self._pair
        if wanted := pair.trained.facts["fingerprints"].get("reference"):
            found = models.named(name, None, pair.meta_model, self._config, pair.backend.four_bit_layer)
            if models.fingerprint(found) != wanted:
                raise UserError(f"{name} is not the reference that this run was trained against.")

    def _reference(self, number: int) -> np.ndarray:
        if known := self._objective.references:
            return np.array([known[key] for key in self._keys[number]])
        return -self._scores["base"][number].loss if self.sides else np.zeros(len(self._keys[number]))

    def figures(self, side: str) -> Figures:
        """A tie counts half, so a model that is its own reference is right by chance."""
        config, examples, (scores, *others) = self._config, self._examples, self._scores[side]
        columns = (
            torch.tensor(a).view(len(examples), -1).unbind(1) for a in (-scores.loss, self._reference(0), scores.tokens)
        )
        sides = [Answers(*parts) for parts in zip(*columns, strict=True)]
        is_good = examples.table["is_good"] if isinstance(examples, Labelled) else np.full(len(examples), True)
        if isinstance(examples, Labelled):
            kl = max(0.0, float(np.mean(-others[0].loss - self._reference(1)))) if others else 0.0
            labels, share = torch.tensor(is_good), torch.tensor(is_good.mean())
            own, flipped = (preference_losses.of_labelled(config, sides[0], y, kl, share) for y in (labels, ~labels))
        else:
            mean = sides[0].tokens.mean()
            own, flipped = (preference_losses.of_pairs(config, a, b, mean) for a, b in (sides, sides[::-1]))
        each = np.ones(len(examples))
        figures = {
            "loss": Figure(own["loss"].numpy(), each),
            "rewards/accuracies": Figure(
                (1 + own["rewards/accuracies"] - flipped["rewards/accuracies"]).numpy() / 2, None
            ),
        }
        if not isinstance(examples, Labelled):
            figures["rewards/margins"] = Figure(own["rewards/margins"].numpy(), each)
            figures["chosen_is_likelier"] = Figure((sides[0].mean > sides[1].mean).numpy(), None)
        figures = {k: own for k, own in figures.items() if self._has_reference or k == "chosen_is_likelier"}
        of_good = (values[:: config.group_size] * is_good for values in (scores.hits, scores.tokens))
        return figures | {"mean_token_accuracy": Figure(*of_good)}
