"""Algorithm 1. Forward passes are measured, and every decision is made at the optimizer's step."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..concepts.concept import Concept
from ..concepts.device import get_pooler, use_plain_tensors
from ..concepts.forward import LibraryForward
from ..concepts.library import Event, Library
from ..data import IGNORE_INDEX
from ..routing.tokens import TokenBatch
from ..utils.distributed import gather_full_tensor
from ..utils.transfer import use_cpu_default
from . import planning
from .admission import AdmissionResult, describe_full_library, evaluate_admission, is_revisited
from .candidate import CandidateParameters, Weights
from .collector import StatisticsCollector
from .examples import TrainingExample, create_gate_override, find_dependent_tokens, find_examples
from .invariance import Invariance
from .key_assignment import KeyAssigner
from .negative_prompts import NegativePrompts
from .negatives import add_key_space, compute_generic_states
from .parents import Lineage, create_lineage, find_routed_concept, select_lineage
from .replay import recompute_gradient
from .runner import Runner
from .spawn import create_spawn, detect_failure
from .state import STATE_VERSION, CandidateState
from .statistics import BatchStatistics
from .step import StepSummary, combine_statistics, get_inputs, summarize_step
from .step_correction import correct_step

logger = logging.getLogger(__name__)

_MAX_EXAMPLES_PER_STEP = 512
_LOCK = threading.RLock()


class ForwardPlan(NamedTuple):
    """A training pass.

    Attributes:
        forward: The edits that apply.
        examples: None if the caller passed no labels.
        masks: The attention mask (b, t) and the tokens that the candidate can affect, if these are known.
    """

    forward: LibraryForward
    examples: list[TrainingExample] | None
    masks: tuple[NDArray, NDArray] | None


class StepDecision(NamedTuple):
    """What the optimizer must do: whether to apply the gradient, and whether to reset the candidate's moments."""

    has_examples: bool
    applies_gradient: bool
    has_spawned: bool = False


class EvolutionEngine:
    """Grows one library.

    Attributes:
        admitted: The library without the candidate.
        state: The candidate in training, or None.
        run: The number of the current training run, or None between runs.
        invariance: The user's transformations.
        negatives: Prompts that new keys must not accept.
        outcome: Why the latest steps learned nothing, if they did not.
    """

    def __init__(self, parameters: CandidateParameters, library: Library) -> None:
        self.parameters, self.config = parameters, parameters.config
        self.admitted = library
        self.state: CandidateState | None = None
        self.run: int | None = None
        self.invariance: Invariance | None = None
        self.negatives: NegativePrompts | None = None
        self.outcome: str | None = None
        self._admission: AdmissionResult | None = None
        self._pending: list[BatchStatistics] = []
        self._runner: Runner | None = None
        self._labeled_examples: list[TrainingExample] = []
        self._isolation: tuple[int, Library] | None = None

    @property
    def library(self) -> Library:
        """What runs outside training and what is saved: the admitted concepts, and the candidate if it qualifies."""
        if (isolation := self._isolation) is not None and isolation[0] != threading.get_ident():
            return isolation[1]
        return self.admitted if (state := self.state) is None else (self._admission or self._admit(state)).library

    @property
    def is_owned_by_other_thread(self) -> bool:
        return (isolation := self._isolation) is not None and isolation[0] != threading.get_ident()

    @property
    def has_pending_statistics(self) -> bool:
        """Whether a backward pass has happened since the last step."""
        return bool(self._pending)

    @torch.compiler.disable
    def _admit(self, state: CandidateState) -> AdmissionResult:
        with _LOCK, use_plain_tensors(state.pooled_state.device):
            if self._admission is None:
                edit = self.parameters.create_edit(state.average or state.weights, state.pooled_state)
                assert self._runner is not None
                assigner = KeyAssigner(self._runner, state, self.config, self.negatives)
                self._admission = evaluate_admission(self.admitted, state, edit, self.config, assigner)
            return self._admission

    def get_rejection_reason(self) -> str | None:
        """Return why the latest training added nothing, or None if it added a concept."""
        if self.state is None or self.is_owned_by_other_thread:
            return self.outcome
        decision = self._admit(self.state).events[0]
        return None if decision.kind == "admit" else decision.reason

    def finish_candidate(self) -> None:
        """Make the admission or the rejection of the candidate final."""
        self._require_ownership()
        library = self.library
        if self.state is not None:
            self.outcome = self.get_rejection_reason()
            _log_events(self._admit(self.state).events)
        self.admitted, self.state, self._admission = library.finalize_concepts(), None, None

    def finish_run(self) -> None:
        self.finish_candidate()
        self.run = None

    def set_library(self, library: Library, events: Sequence[Event] = ()) -> None:
        """Replace the library, and discard any candidate."""
        self._require_ownership()
        _log_events(events)
        self.admitted, self.state, self._admission = library.append_events(*events), None, None
        self.outcome, self._pending = None, []

    def set_negatives(self, negatives: NegativePrompts | None) -> None:
        self.negatives, self._admission = negatives, None

    def _require_ownership(self) -> None:
        if self.is_owned_by_other_thread:
            raise RuntimeError("`adapt` is already in progress in another thread, so the library cannot be changed")

    @contextmanager
    def isolate_thread(self) -> Iterator[None]:
        """Inside the block, other threads see the library as it was before it, and cannot change it."""
        with _LOCK:
            self._require_ownership()
            previous = self._isolation
            self._isolation = previous or (threading.get_ident(), self.library)
        try:
            yield
        finally:
            self._isolation = previous

    # The forward pass

    @use_cpu_default()
    def prepare_space(self, runner: Runner) -> None:
        """Give the library the key space that its next keys need."""
        self._runner = runner
        if self.config.gate != "learned" and (library := add_key_space(self.admitted, runner)) is not self.admitted:
            self.admitted, self._admission = library, None

    def prepare_training(self, runner: Runner) -> None:
        """Fit what training needs from generic text, unless that is done."""
        self.prepare_space(runner)
        if self.parameters.read_scale is None and not self.config.tied:
            with use_plain_tensors(self.parameters.reference_parameter.device):
                self.parameters.fit_read_scale(compute_generic_states(runner, self.admitted.layout.target_layers))

    def list_read_layers(self, runner: Runner) -> list[int]:
        """Return the layers, up to the first target layer, whose inputs training reads."""
        self.prepare_training(runner)
        batch = TokenBatch.from_input_ids(torch.zeros(1, 1, dtype=torch.long))
        layers = planning.create_inference_forward(self.parameters, self.admitted, batch).read_layers
        return [layer for layer in layers if layer <= self.admitted.layout.target_layers[0]]

    def plan_forward(self, runner: Runner, batch: TokenBatch) -> ForwardPlan:
        """Return the plan of a pass in training mode, which `prepare_training` has preceded."""
        state, examples, masks = self.state, None, None
        gate_override: planning.GateOverride = partial(planning.infer_gate_override, state, batch)
        compares = state is not None and planning.compares_libraries(state, self.config.kl_weight)
        if batch.shift_labels is not None:
            examples, attention_mask = self._find_examples(runner, batch, batch.shift_labels != IGNORE_INDEX)
            late_onset = 0.0 if compares else self.config.late_onset
            edits_prompt = state is not None and state.edits_prompt
            weights = create_gate_override(
                examples, attention_mask.shape, late_onset, self.admitted.steps, edits_prompt
            )
            gate_override = partial(planning.upload_gate_override, weights, batch)
            if self.config.gate != "learned":
                masks = attention_mask, find_dependent_tokens(examples, weights)
        if state is None:
            forward = planning.create_gradient_forward(self.parameters, self.admitted, gate_override, batch)
        else:
            forward = planning.create_candidate_forward(self.parameters, self.admitted, state, gate_override, batch)
            forward.keeps_target_states = compares
        return ForwardPlan(forward, examples, masks)

    def _find_examples(
        self, runner: Runner, batch: TokenBatch, label_mask: Tensor
    ) -> tuple[list[TrainingExample], NDArray]:
        space, device = self.admitted.space, batch.attention_mask.device
        turns = None if space is None else get_pooler(self.admitted, device).matcher.find_turns(batch)[0]
        return find_examples(batch, label_mask.to(device), turns, space, runner.tokenizer)

    def observe_forward(
        self, runner: Runner, plan: ForwardPlan, inputs: dict[str, Any] | None, hidden: Tensor, logits: Tensor | None
    ) -> None:
        """Count this pass if its backward pass follows. Without labels, the gradient shows the trained positions."""
        statistics_plan = planning.plan_statistics(self.parameters, self.admitted, self.state, self.invariance)
        room, detached = _MAX_EXAMPLES_PER_STEP - sum(len(batch.records) for batch in self._pending), hidden.detach()

        @torch.no_grad()
        def create_collector(forward: LibraryForward, examples: list[TrainingExample]) -> StatisticsCollector:
            return StatisticsCollector(
                runner, statistics_plan, forward, examples[: max(room, 0)], inputs, detached, logits
            )

        unread = [plan.forward if plan.examples is None else create_collector(plan.forward, plan.examples)]
        logits = None

        def accumulate_statistics(gradient: Tensor) -> Tensor:
            if not unread:
                return gradient
            if isinstance(collector := unread.pop(), LibraryForward):
                collector = create_collector(
                    collector, self._find_examples(runner, collector.batch, gradient.any(-1))[0]
                )
            gradient = collector.complete_gradient(gradient)
            earlier = self._labeled_examples if self._pending else []
            self._runner, self._labeled_examples = runner, earlier + (plan.examples or [])
            self._pending.append(collector.statistics)
            if self.outcome is None and self.state is None:
                self.outcome = "no optimizer step has followed; concepts grow at the steps of a torch optimizer"
            return gradient

        hidden.register_hook(accumulate_statistics)

    # The optimizer's step

    @use_cpu_default()
    def decide_step(self, *, is_new_run: bool) -> StepDecision:
        """Act on the examples since the last step, of which there must be statistics."""
        self._require_ownership()
        pending, self._pending = self._pending, []
        with use_plain_tensors(pending[0].values.device):
            statistics = combine_statistics(pending)
            if is_new_run and len(statistics.records):
                self.finish_run()
            step = self._summarize_step(statistics)
            if self.state is not None and (step.examples or not step.has_finite_gradient):
                self.state.overflow_count = 0 if step.has_finite_gradient else self.state.overflow_count + 1
                self._admission = None
            if step.examples and step.has_finite_gradient:
                return self._evolve(step)
        self.outcome = "the loss or its gradient is not finite" if len(statistics.records) else "no token is trained"
        return StepDecision(bool(step.examples), applies_gradient=False)

    def _summarize_step(self, statistics: BatchStatistics) -> StepSummary:
        device, state = statistics.values.device, self.state
        checks = [gradient.isfinite().all().to(device) for gradient in self.parameters.get_gradients().values()]
        is_finite = torch.stack([*checks, torch.ones((), dtype=torch.bool, device=device)]).all()
        shift = (
            torch.zeros((), device=device)
            if state is None
            else state.detector.measure_shift(get_inputs(statistics, self.admitted))
        )
        # Between passes, FSDP has sharded the weights of a learned gate.
        weights = {name: gather_full_tensor(w.detach()) for name, w in self.parameters.get_shared_weights().items()}
        view_gate = planning.get_view_gate(self.parameters, self.admitted, device, weights)
        return summarize_step(statistics, self.admitted, view_gate, is_finite, shift)

    def _evolve(self, step: StepSummary) -> StepDecision:
        config, previous, applies_gradient = self.config, self.state, True
        if self.run is None:
            self._start_run()
        cause = None if previous is None else self._detect_end(previous, step)
        if previous is None or cause is not None:
            self.finish_candidate()
            step = step if previous is None else self._summarize_step(step.statistics)
            applies_gradient = (self._spawn_candidate(step, cause) and previous is None) or self._recompute_gradient()
            examples = [e._replace(reference_loss=torch.nan, kl=torch.nan, activity=1.0) for e in step.examples]
            statistics = step.statistics._replace(layer_moments=step.statistics.layer_moments[:0])
            step = replace(step, statistics=statistics, examples=examples)
        self.admitted = self.admitted.update_history(events=self.admitted.events, steps=self.admitted.steps + 1)
        if (state := self.state) is None:
            return StepDecision(True, applies_gradient=False)
        state.add_step(step, config.kl_limit)
        if config.prompt_edit:
            state.choose_onset(len(step.examples))
        self._admission = None
        self._merge_concepts(state)
        if applies_gradient:
            state.has_gradient = True
            features = step.statistics.view_features.nan_to_num()
            self.parameters.add_penalty_gradients(
                state.weights, state.pooled_state, self.admitted, state.parents, features
            )
        return StepDecision(True, applies_gradient, has_spawned=state is not previous)

    def _start_run(self) -> None:
        """Number the run even if it adds nothing, so that its rollback does not undo the run before."""
        self.run, shared = self.admitted.latest_run + 1, self.parameters.get_shared_weights()
        weights = (
            {name: weight.cpu() for name, weight in self.parameters.copy_weights().items() if name in shared}
            if shared
            else {}
        )
        self.admitted = replace(self.admitted, run_count=self.run, previous_weights=weights)

    def _detect_end(self, state: CandidateState, step: StepSummary) -> str | None:
        if state.steps < self.config.trial_steps:
            return None
        if self.config.spawn_on == "entropy":
            return "the model still fails" if detect_failure(step.examples, self.config)[0] else None
        if not self.config.detect_change:
            return None
        return state.detector.detect_change([example.loss for example in step.examples], step.input_shift)

    def _spawn_candidate(self, step: StepSummary, cause: str | None) -> bool:
        """Return whether a candidate was spawned whose first pass was the one before: a zero edit, acting alone."""
        config, library = self.config, self.admitted
        fails, metric = detect_failure(step.examples, config)
        if not fails:
            self.outcome = f"the model does not fail on these rows: {metric}"
            return False
        routed = find_routed_concept(library, step, self.parameters.layout.rank) if config.warm_start else None
        if len(library) >= config.max_concepts and routed is None and not config.prune_above:
            reason = describe_full_library(config)
            if self.outcome != reason and [event.kind for event in library.events[-1:]] != ["full"]:
                self._record_event(Event("full", library.steps, None, reason))
            self.outcome = reason
            return False
        if (spawn := create_spawn(self.parameters, library, step, self._choose_lineage(step, routed))) is None:
            self.outcome = "no candidate passed the reconstruction test"
            return False
        before = self.parameters.copy_weights()
        assert self.run is not None
        self.state, self.outcome = CandidateState.from_spawn(spawn, library, self.run, config.kl_weight), None
        self.parameters.assign_weights(spawn.weights)
        origin = f"; it starts from {' and '.join(spawn.parents)}" if spawn.parents else ""
        self._record_event(Event("spawn", library.steps, None, f"{cause or metric}{origin}"))
        if config.tied or config.generator or config.gate == "learned" or any(step.active_ids):
            return False
        return bool(torch.stack([(before[name] == weight).all() for name, weight in spawn.weights.items()]).all())

    def _recompute_gradient(self) -> bool:
        """Return whether a new candidate got the gradient of the step that spawned it."""
        runner, state = self._runner, self.state
        if state is None or runner is None or runner.is_sharded or self.config.gate == "learned":
            return False
        return recompute_gradient(
            runner, self.parameters, self.admitted, state.pooled_state, self._labeled_examples, state.edits_prompt
        )

    def _choose_lineage(self, step: StepSummary, routed: Concept | None) -> Lineage:
        config, runner = self.config, self._runner
        assert runner is not None
        if config.warm_start and self.admitted.space is not None and not (config.tied or runner.is_sharded):
            return select_lineage(
                runner, self.admitted, step, self._labeled_examples, routed, self.parameters.layout.rank
            )
        return create_lineage([] if routed is None else [routed])

    def _merge_concepts(self, state: CandidateState) -> None:
        if merged := state.merging.decide_merge(self.admitted, self.config.merge_weight):
            child, event = merged
            self.admitted = self.admitted.add_concepts([replace(child, run=state.run)])
            state.parents = tuple(dict.fromkeys(child.id if id in child.parents else id for id in state.parents))
            self._record_event(event)
        if (interval := self.config.merge_interval) and self.admitted.steps % interval == 0:
            state.merging.propose_merge(self.admitted, partial(is_revisited, self.admitted, state=state))

    @torch.no_grad()
    def record_weights(self, learning_rate: float, before: Weights | None = None) -> None:
        """Record the weights after a step, which is corrected if `before` is given, and undone if it is not finite."""
        if (state := self.state) is None:
            return
        weights = self.parameters.copy_weights()
        if before is not None:
            with torch.autocast(state.pooled_state.device.type, enabled=False):
                weights = correct_step(before, weights, self.parameters.get_gradients())
        is_finite = torch.stack([weight.isfinite().all() for weight in weights.values()]).all()
        weights = {name: torch.where(is_finite, weight, state.weights[name]) for name, weight in weights.items()}
        self.parameters.assign_weights(weights)
        state.update_weights(weights, learning_rate, averaged=self.config.average)
        self._admission = None

    def _record_event(self, event: Event) -> None:
        _log_events([event])
        self.admitted = self.admitted.append_events(event)

    # Checkpoints

    def state_dict(self) -> dict[str, Any] | None:
        """Return what resuming needs besides the adapter of the same step, or None without a candidate."""
        if self.state is None:
            return None
        admission = self._admit(self.state)
        return {
            "candidate": self.state.state_dict(),
            "saved_ids": admission.library.ids,
            "admission_events": [astuple(event) for event in admission.events],
            "negative_count": 0 if self.admitted.negatives is None else len(self.admitted.negatives.run),
            "usage": {concept.id: concept.usage for concept in self.admitted.stored},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Reopen the candidate of `state_dict`. With a state of another version, a new candidate is spawned instead.

        Raises:
            ValueError: If the library is not the one that was saved with the state.
        """
        library, events = self.library, [Event(*event) for event in saved["admission_events"]]
        if saved["candidate"]["version"] != STATE_VERSION:
            return
        if library.ids != saved["saved_ids"]:
            raise ValueError("this optimizer state belongs to another library; load the adapter saved with it first")
        stored = tuple(replace(c, usage=saved["usage"][c.id]) for c in library.stored if c.id in saved["usage"])
        negatives = library.negatives and library.negatives.select_rows(
            torch.arange(len(library.negatives.run)) < saved["negative_count"]
        )
        self.set_library(replace(library, stored=stored, negatives=negatives, events=library.events[: -len(events)]))
        self.state = state = CandidateState.from_state_dict(saved["candidate"], self.admitted)
        self.run, self._admission = state.run, AdmissionResult(library, events)
        self.parameters.assign_weights(state.weights)


def _log_events(events: Sequence[Event]) -> None:
    for event in events:
        logger.log(logging.WARNING if event.kind in ("full", "supersede") else logging.INFO, "%s", event)
