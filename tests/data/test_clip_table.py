"""Queries on stored, concatenated and selected tables give the same answers as on plain lists."""

import pickle
import unicodedata
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from dhbow.data.clip_table import ClipTable
from dhbow.data.schema import ClipInfo
from dhbow.data.table_files import encode_partition, read_partition
from dhbow.filesystem.location import Location

TEXT = st.lists(st.sampled_from(["a", "B", "É", "e\u0301", "\u0301", "ß", "\0", "x" * 195]), max_size=3).map("".join)
OTHER_FIELDS = ("group", "split", "frame_size", "hash", "spans", "damage", "clock_offset", "frame_rate")
CLIP_INFOS = st.builds(
    ClipInfo,
    name=TEXT,
    labels=st.sampled_from([(), ("a",), ("a", 2)]),
    duration=st.sampled_from([None, 1.5]),
    source=st.sampled_from([None, "ab", "a"]),
    **{field: st.just(ClipInfo._field_defaults[field]) for field in OTHER_FIELDS},
)


def store_partition(directory, infos):
    location = Location.from_path(directory)
    files = encode_partition(location, ClipTable.from_infos(infos))
    files.write(location)
    return read_partition(location, len(infos), files.checksum)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(CLIP_INFOS, min_size=1, max_size=4), min_size=1, max_size=3), st.sets(TEXT), st.data())
def test_table_queries_match_plain_lists(tmp_path_factory, partitions, texts, data):
    tables = [store_partition(tmp_path_factory.mktemp("partition"), infos) for infos in partitions[1:]]
    whole_table = ClipTable.concatenate([ClipTable.from_infos(partitions[0]), *tables])
    all_infos = [info for infos in partitions for info in infos]
    indices = data.draw(st.lists(st.integers(-len(all_infos), len(all_infos) - 1), max_size=6))
    fragments = {unicodedata.normalize("NFC", text).casefold() for text in texts}

    for table, infos in [(whole_table, all_infos), (whole_table[indices], [all_infos[index] for index in indices])]:
        assert table.match_values("name", texts).tolist() == [info.name in texts for info in infos]
        assert table.match_values("source", {"a", None}).tolist() == [info.source != "ab" for info in infos]
        assert table.match_values("labels", {()}).tolist() == [not info.labels for info in infos]
        folded_names = [unicodedata.normalize("NFC", info.name).casefold() for info in infos]
        expected_mask = [any(fragment in name for fragment in fragments) for name in folded_names]
        assert table.search_names(fragments).tolist() == expected_mask
        assert table.count_values("labels") == Counter(info.labels for info in infos)
        assert list(table.iter_column("name")) == [info.name for info in infos]
        assert table.make_infos() == pickle.loads(pickle.dumps(table)).make_infos() == infos
