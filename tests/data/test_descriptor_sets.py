"""Collections and stores with several descriptor sets."""

import numpy as np
import pytest

import dhbow
from dhbow import Collection, InputError, open_collection
from dhbow.inspection.summary import summarize


@pytest.fixture
def color_clips(clips, rng):
    arrays = [rng.integers(0, 256, (index % 4, 5), np.uint8) for index in range(len(clips))]
    return Collection.from_arrays(arrays, names=clips.names, splits=["train"] * len(clips), origin={"tool": "color"})


@pytest.fixture
def combined_clips(clips, color_clips):
    return Collection.from_sets({"motion": clips, "color": color_clips})


def test_store_keeps_each_set_through_appending_and_relabeling(clips, color_clips, combined_clips, tmp_path):
    store = tmp_path / "store"
    combined_clips[:20].save(store)
    Collection.from_sets({"color": color_clips, "motion": clips})[20:].save(store, append=True)
    (tmp_path / "labels.csv").write_text(f"clip,label\n{clips.names[3]},new\n")
    dhbow.relabel(store, tmp_path / "labels.csv")

    assert open_collection(store).descriptor_sets == ("motion", "color")
    for set_name, expected in {"motion": clips, "color": color_clips}.items():
        stored_clips = open_collection(store, descriptor_set=set_name)
        assert stored_clips.schema == expected.schema
        assert stored_clips.compute_hashes() == stored_clips.hashes == expected.hashes
        assert stored_clips.labels[3] == "new"
        assert stored_clips.groups.tolist() == clips.groups.tolist()
        assert set(stored_clips.splits) == {"train"}
    assert summarize(store)["color: descriptors"].startswith("54 x 5 uint8")

    assert dhbow.verify(store) == []
    color_segment = open_collection(store, descriptor_set="color").get_rows().sources[-1].location
    (color_segment / "c/0/0").write(b"corrupt")
    assert len(dhbow.verify(store)) == 12


def test_model_selects_the_set_that_it_was_trained_on(clips, combined_clips, tmp_path):
    model = dhbow.train(clips, dhbow.BoW(4, random_state=0))
    combined_clips.save(tmp_path / "store")
    assert dhbow.predict(model, tmp_path / "store") == dhbow.predict(model, clips)
    assert dhbow.predict(model, combined_clips) == dhbow.predict(model, clips)
    with pytest.raises(InputError, match=r"2 of the descriptor sets of these clips \(a, b\)"):
        dhbow.predict(model, Collection.from_sets({"a": clips, "b": clips}))


def test_collection_requires_a_choice_among_its_sets(clips, combined_clips, tmp_path):
    with pytest.raises(InputError, match="several descriptor sets: motion, color"):
        dhbow.BoW(4).fit(combined_clips)
    with pytest.raises(InputError, match=r"'colour'.*'motion'.*'color'"):
        combined_clips.select_set("colour")
    combined_clips.save(tmp_path / "store")
    with pytest.raises(InputError, match=r"sets \['motion', 'color'\], but the new clips have \['default'\]"):
        clips.save(tmp_path / "store", append=True)
    with pytest.raises(InputError, match="but the new clips have only one"):
        dhbow.write_collection([clips[0]], tmp_path / "store", append=True)


@pytest.mark.parametrize(
    ("make_sets", "message"),
    [
        (lambda clips: {"a": clips, "b": clips[1:]}, "'b' has 35 clips, but 'a' has 36"),
        (lambda clips: {"a": clips, "b": clips[::-1]}, "The name of clip .* in the set 'b'"),
        (lambda clips: {"a": clips, "b": clips.relabelled(["x"] * 36)}, r"The labels of clip .* is \('x',\)"),
        (lambda clips: {"../a": clips}, "must start with a lowercase letter"),
        (lambda clips: {}, "one or more names"),
        (lambda clips: {"a": list(clips)}, "to Collections"),
    ],
)
def test_from_sets_rejects_inconsistent_sets(clips, make_sets, message):
    with pytest.raises(InputError, match=message):
        Collection.from_sets(make_sets(clips))
