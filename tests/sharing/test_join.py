"""The rules of joining, on synthetic libraries."""

import random
from dataclasses import replace

import pytest
import torch

from peft_rce.concepts.concept import Concept
from peft_rce.concepts.edit import Edit
from peft_rce.concepts.library import MAX_NAME, Layout, Library
from peft_rce.evolution.config import EvolutionConfig
from peft_rce.routing.format_1 import Covariance, LinearProbes
from peft_rce.routing.view_gates import PoolingSpec
from peft_rce.sharing.join import finish_join, join_libraries

LAYOUT = Layout(hidden_size=8, rank=2, target_layers=(1,), views=(PoolingSpec(1, 1.0),))


def create_concept(seed, **fields):
    generator = torch.Generator().manual_seed(seed)
    samples = {name: torch.randn(shape, generator=generator) for name, shape in LAYOUT.get_view_shapes().items()}
    probes = LinearProbes(samples["centre"], samples["detectors"], 10 * samples["inputs"], torch.zeros(8))
    return Concept(
        Edit(samples["read"], samples["bias"], samples["write"]), probes, torch.ones(2, 1, 8), rows=9, **fields
    )


def create_library(*concepts, variance=1.0):
    covariance = Covariance(torch.zeros(1, 8), torch.full((8,), variance))
    return Library(LAYOUT, concepts, covariance=covariance, covariance_count=len(concepts))


def test_covariances_are_pooled_by_the_count_of_new_concepts():
    joined, _ = join_libraries(
        create_library(create_concept(0)), create_library(*map(create_concept, range(4)), variance=5.0), "a directory"
    )
    assert joined.covariance_count == 4
    torch.testing.assert_close(joined.covariance.variance, torch.full((8,), (1.0 + 3 * 5.0) / 4))


def test_existing_names_stay_and_conflicting_new_names_get_a_suffix():
    old, other = create_concept(0, name="x"), create_concept(1, name="y")
    successor, conflicting, named_like_id = (
        create_concept(2, name="z", replaces=(old.id,)),
        create_concept(3, name="x"),
        create_concept(4, name=other.id),
    )
    joined, events = join_libraries(
        create_library(old, other), create_library(conflicting, named_like_id, successor), "a directory"
    )
    names = {c.id: c.name for c in joined.concepts}
    assert names == {
        other.id: "y",
        successor.id: "x",
        conflicting.id: f"x-{conflicting.id}",
        named_like_id.id: f"{other.id}-{named_like_id.id}",
    }
    assert [(event.kind, event.concept) for event in events][-1] == ("prune", old.id)


@pytest.mark.parametrize(("interval", "count"), [(16, 1), (0, 2)])
def test_duplicates_are_merged_unless_merging_is_off(interval, count, caplog):
    first = create_concept(0)
    second = replace(first, edit=replace(first.edit, write=1.1 * first.edit.write), id="")
    joined, _ = join_libraries(create_library(first), create_library(second), "a directory")
    finished, events = finish_join(joined, EvolutionConfig(merge_interval=interval, max_concepts=count))
    assert len(finished) == count
    assert [event.kind for event in events] == ["merge"] * (2 - count)
    assert (first.id in caplog.text and second.id in caplog.text) == (count == 2)
    assert join_libraries(finished, create_library(first, second), "a directory") == (finished, [])


def test_duplicates_that_disagree_stay_and_are_named(caplog):
    first = create_concept(0, name="ours")
    second = replace(first, edit=replace(first.edit, write=-first.edit.write), id="", name="theirs")
    finished, _ = finish_join(
        join_libraries(create_library(first), create_library(second), "a directory")[0], EvolutionConfig()
    )
    assert finished.ids == (first.id, second.id)
    assert f"{first.id} (ours) and {second.id} (theirs)" in caplog.text


@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_joins_keeps_only_the_newest_version_of_each_concept(seed):
    rng, lineages = random.Random(seed), []
    for lineage in range(5):
        lineages.append([])
        for version in range(3):
            name = rng.choice([None, "a", "b", "a\nb", "n" * 300])
            lineages[-1].append(
                create_concept(10 * lineage + version, name=name, replaces=tuple(c.id for c in lineages[-1]))
            )
    libraries = [create_library(*map(rng.choice, rng.sample(lineages, rng.randint(1, 5)))) for _ in range(4)]
    offered = {id for part in libraries for id in part.ids}
    newest = [[c.id for c in lineage if c.id in offered][-1:] for lineage in lineages]

    for _ in range(3):
        joined = Library(LAYOUT)
        for part in rng.sample(libraries, len(libraries)):
            before, (joined, _) = joined, join_libraries(joined, part, "a directory")
            assert all(joined.get_concept(c.name).id == c.id for c in before.concepts if c.name and c.id in joined.ids)
        assert sorted(joined.ids) == sorted(id for ids in newest for id in ids)
        names = [c.name for c in joined.concepts if c.name]
        assert len(set(names)) == len(names)
        assert all(name.isprintable() and len(name) <= MAX_NAME for name in names)
        assert all(join_libraries(joined, part, "a directory")[0] is joined for part in libraries)
