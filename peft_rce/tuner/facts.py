"""`model.facts`: the facts of one adapter, to read and to change."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase

from ..concepts.device import use_plain_tensors
from ..concepts.facts import FactTable
from ..data import Rows, Source, read_rows
from ..editing.fact_keys import create_phrasing_keys
from ..editing.fact_rows import encode_phrasings, find_prompt_owners
from ..editing.facts import AddedFacts, add_facts
from ..modeling.runner import DecoderRunner
from ..utils.progress import Progress, ignore_progress
from ..utils.transfer import use_cpu_default
from .adapter import Adapter


@dataclass(frozen=True)
class Fact:
    """A fact. Its prompts and its answer are not stored as text.

    Attributes:
        id: The `id` of its rows, or a random one.
        phrasing_count: The number of distinct prompts that it was given.
    """

    id: str
    phrasing_count: int


class Facts:
    """The facts of one adapter, oldest first, as a collection that is indexed by id.

    Get it from `model.facts` or `facts_of`. A change to the facts ends the training of the candidate.
    """

    def __init__(self, adapter: Adapter, runner: DecoderRunner) -> None:
        self.adapter, self.runner = adapter, runner

    @property
    def table(self) -> FactTable | None:
        """The stored tensors, or None if there are no facts."""
        return self.adapter.engine.library.facts

    def __len__(self) -> int:
        return len(self.table or ())

    def __iter__(self) -> Iterator[Fact]:
        return iter(()) if (table := self.table) is None else map(Fact, table.ids, table.phrasing_counts)

    def __getitem__(self, fact_id: str) -> Fact:
        if (table := self.table) is None or fact_id not in table.indices:
            raise KeyError(f"unknown fact {fact_id!r}")
        return Fact(fact_id, table.phrasing_counts[table.indices[fact_id]])

    def __contains__(self, key: object) -> bool:
        return (table := self.table) is not None and (key.id if isinstance(key, Fact) else key) in table.indices

    def __repr__(self) -> str:
        return f"Facts(count={len(self)})"

    def add(
        self,
        rows: Source | Rows,
        tokenizer: PreTrainedTokenizerBase,
        *,
        negatives: Source | Rows | Iterable[str] | None = None,
        progress: Progress = ignore_progress,
    ) -> AddedFacts:
        """Add or correct facts of this adapter, as `RCEModel.add_facts` describes."""
        return add_facts(self.adapter.engine, self.runner, rows, tokenizer, negatives, progress)

    @use_cpu_default()
    def remove(self, fact_ids: str | Iterable[str]) -> None:
        """Erase facts of this adapter, as `RCEModel.remove_facts` describes."""
        engine = self.adapter.engine
        with engine.isolate_thread():
            ids = {self[fact_id].id for fact_id in ([fact_ids] if isinstance(fact_ids, str) else fact_ids)}
            if ids:
                engine.finish_candidate()
                engine.set_library(engine.library.erase_facts(ids))

    def find_ids(self, rows: Source | Rows, tokenizer: PreTrainedTokenizerBase) -> list[str]:
        """Return the ids of the facts that `rows` refer to, each once.

        Args:
            rows: Anything that `add_facts` takes. A row refers to the fact with its `id`, or, without one, to every
                fact that has its prompt in the same context.
            tokenizer: The model's tokenizer.

        Raises:
            KeyError: If a row refers to no fact. The message has the row's origin.
        """
        library, all_rows = self.adapter.engine.library, list(read_rows(rows))
        by_prompt = {index: row for index, row in enumerate(all_rows) if row.id is None and row.prompt}
        uids: dict[int, int] = {}
        if by_prompt and library.space is not None:
            self.runner.tokenizer, space = tokenizer, replace(library.space, encoder=None)
            with use_plain_tensors(self.runner.device), self.runner.disable_concepts():
                phrasings = encode_phrasings(by_prompt.values(), space, self.runner)
                keys = create_phrasing_keys(self.runner, replace(library, space=space), phrasings, ignore_progress)[0]
            uids = dict(zip(by_prompt, keys.uid.tolist(), strict=True))
        owners, ids = find_prompt_owners(library.facts, list(uids.values())), []
        for index, row in enumerate(all_rows):
            by_id = [row.id] if row.id and row.id in self else []
            matches = owners[uids[index]] if index in uids else by_id
            if not matches:
                raise KeyError(f"{row.origin}: no fact has {'this prompt' if row.id is None else f'the id {row.id!r}'}")
            ids += matches
        return list(dict.fromkeys(ids))
