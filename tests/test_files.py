import gzip
import importlib
import io
import os
import subprocess
import sys
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from musasim import UsageError
from musasim.files import decode, read_text, replacing, write_text
from musasim.outputs import TRACE, claim
from tests.support import ROOT, unavailable


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "result"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), path.read_text()) == (["result"], "old")  # noqa: PTH208


def test_a_write_goes_through_a_link_and_keeps_the_mode(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write_text(link, "new")
    assert (link.is_symlink(), target.read_text()) == (True, "new")
    assert target.stat().st_mode & 0o777 == 0o600


def test_errors_name_the_file(tmp_path):
    with pytest.raises(UsageError, match=r"cannot write .*missing/x: No such"):
        write_text(tmp_path / "missing" / "x", "")
    with pytest.raises(UsageError, match=r"cannot read .*: Is a directory"):
        read_text(tmp_path, 10)
    (tmp_path / "large").write_bytes(bytes(2 << 20))
    with pytest.raises(UsageError, match="limit of 1 MiB"):
        read_text(tmp_path / "large", 1 << 20)


ENCODINGS = ["utf-8", "utf-8-sig", "cp1252"]
ENCODINGS += [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
LOG = (ROOT / "tests/measurements/samples/write_bw.log").read_text()
TEXTS = [LOG, "a,b\n1,2\n", "format=1", 'time\xa0=\xa0"5\xa0µs"\n', "t = 5 µs\n", "-" * 87 + "\n"]
TEXTS += [LOG.replace(" ", "\xa0"), "\x1b[0;32mformat=1\x1b[0m\n", LOG + "# café \u2013 “x”\n"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_listed_encoding_reads(encoding):
    assert [decode(text.replace("\n", "\r\n").encode(encoding)) for text in TEXTS] == TEXTS


@settings(max_examples=400)
@given(
    st.text(st.characters(min_codepoint=32, max_codepoint=126), min_size=4, max_size=40),
    st.sampled_from(["\n", " µs\n"]),
    st.sampled_from(ENCODINGS),
)
def test_small_files_read_in_every_listed_encoding(start, end, encoding):
    """With no byte-order mark, UTF-16 and UTF-32 need five characters and a line end."""
    assert decode((start + end).encode(encoding)) == start + end


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-16-be", "utf-32-be"])
@pytest.mark.parametrize("count", [1, 3, 512, 4099])
def test_leading_nuls_are_dropped(encoding, count):
    assert decode(("\0" * count + LOG + "5 µs").encode(encoding)) == LOG + "5 µs"


@pytest.mark.parametrize("tail", [b"\x81", b"\xff\n", "测试".encode()[:-1]])
def test_a_stray_byte_does_not_lose_a_log(tail):
    assert decode(LOG.encode() + tail).startswith(LOG)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_letter_beyond_ascii_may_come_last(encoding):
    assert decode((LOG * 200 + "5 µs").encode(encoding)).endswith("5 µs")


def optional(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        unavailable(f"this Python was built without {module}")


def zipped(data):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("log", data)
    return packed.getvalue()


@pytest.mark.parametrize("content", [b"log", bytes(range(256)) * 9], ids=["short", "long"])
@pytest.mark.parametrize(
    ("pack", "fix"),
    [
        (lambda data: gzip.compress(data, mtime=0), "gunzip"),
        (lambda data: gzip.compress(data, mtime=1_700_000_001), "gunzip"),
        (lambda data: optional("bz2").compress(data), "bunzip2"),
        (lambda data: optional("lzma").compress(data), "unxz"),
        (zipped, "zip archive"),
    ],
)
def test_a_packed_file_is_named_whatever_its_header_holds(tmp_path, pack, fix, content):
    (tmp_path / "log").write_bytes(pack(content))
    with pytest.raises(UsageError, match=fix):
        read_text(tmp_path / "log", 1 << 20)


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_writing_to_our_own_redirected_output_keeps_the_log(tmp_path, stream):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    program = (
        f"import sys; from musasim import files; print('before', file=sys.{stream}); "
        f"files.write_text('/dev/{stream}', 'file\\n'); print('after', file=sys.{stream})"
    )
    with log.open("a") as output:
        subprocess.run([sys.executable, "-c", program], check=True, **{stream: output})
    assert log.read_text().split() == ["earlier", "before", "file", "after"]


def test_a_path_that_cannot_be_written_is_known_beforehand(tmp_path):
    for path, why in ((tmp_path / "no" / "x", "No such"), (tmp_path, "Is a dir"), ("", "Is a dir")):
        with pytest.raises(UsageError, match=f"cannot write {path}: {why}"):
            claim(path, TRACE, "--trace")
    claim(os.devnull, TRACE, "--trace")
    claim(tmp_path / "new", TRACE, "--trace")
    assert list(tmp_path.iterdir()) == []
