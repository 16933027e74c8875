import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import easy_debug as ed
from easy_debug import config
from easy_debug.base.selection import Selection, pack_numbers, unpack_numbers
from easy_debug.ranks import identity

DOTENV = "# ours\nexport ENABLE_EASY_DUMP = \"Yes\"  # on\nOTHER=$(x\nEASY_DUMP_PATH='my run'\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_dotenv_further_up_is_read_as_editors_save_it(monkeypatch, encoding, newline):
    Path(".env").write_bytes(DOTENV.replace("\n", newline).encode(encoding))
    Path("deep/er").mkdir(parents=True)
    monkeypatch.chdir("deep/er")
    assert "/logs/my run/" in ed.easy_dump(1)
    assert "EASY_DUMP_PATH" not in os.environ
    monkeypatch.setenv("ENABLE_EASY_DUMP", "0")
    assert ed.easy_dump(1) is None


@pytest.mark.parametrize(
    "setting",
    [
        "ENABLE_EASY_DUMP=maybe",
        "EASY_DUMP_RANKS=a",
        "EASY_DUMP_STEPS=5-2",
        "EASY_DUMP_INCLUDE=(",
        "EASY_DUMP_LEVEL=all",
        "EASY_DUMP_MAX_BYTES=lots",
        "EASY_DUMP_KEEP_STEPS=0",
    ],
)
def test_a_bad_setting_is_reported_by_name(on, setting):
    name, value = setting.split("=")
    on.setenv(name, value)
    with pytest.raises(ed.EasyDebugError, match=name):
        ed.easy_dump(1)


def test_sizes_and_ranges_are_understood():
    assert [config.parse_size(text) for text in ("20GB", "1.5 kB", "2MiB", "7")] == [20 * 10**9, 1500, 2 << 20, 7]
    assert [n for n in range(160) if n in Selection.parse("2,4-5, */70,158-")] == [0, 2, 4, 5, 70, 140, 158, 159]


@given(st.lists(st.integers(0, 300), unique=True, min_size=1))
def test_packed_numbers_come_back_in_their_order(values):
    assert list(unpack_numbers(pack_numbers(values))) == values


@given(st.text("0123456789,-*/ x", max_size=10))
def test_any_selection_parses_or_is_refused_in_one_line(text):
    try:
        assert Selection.parse(text).ranges
    except ed.EasyDebugError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        ("RANK=3 WORLD_SIZE=8 SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_STEP_ID=0", (3, 8)),
        ("SLURM_PROCID=2 SLURM_NTASKS=4 SLURM_STEP_ID=0", (2, 4)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", (0, 1)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", (1, 2)),
        ("PMI_RANK=5 PMI_SIZE=6", (5, 6)),
    ],
)
def test_rank_and_world_size_come_from_the_launcher(monkeypatch, variables, expected):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert identity.who()[:2] == expected


@given(st.sampled_from(["3", "2-6", "5-", "*/4", "1-9/3,12"]), st.integers(-3, 14), st.integers(0, 5))
def test_a_selection_overlaps_a_stretch_if_it_holds_one_of_its_numbers(text, first, more):
    chosen = Selection.parse(text)
    assert chosen.overlaps(first, first + more) == any(first + offset in chosen for offset in range(more + 1))
