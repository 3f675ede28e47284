"""Writes, logs and locks, also on file systems that cannot lock."""

import errno
import fcntl
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hla_vit import lease
from hla_vit.errors import UserError
from hla_vit.files import read_json_lines, sole_writer, taking_turns, write_text, writing
from tests.helpers import contents, refusal, start

HOLDER = """
import errno, fcntl, pathlib, socket, sys
from hla_vit import files, lease

def fail(*_):
    raise OSError(errno.ENOSYS, "no locks")

if sys.argv[2] != "flock":
    fcntl.flock, socket.gethostname, lease.RENEW_EVERY_S = fail, lambda: sys.argv[2], 0.05
with files.sole_writer(pathlib.Path(sys.argv[1], ".lock"), sys.argv[1]):
    print("held", flush=True)
    sys.stdin.read()
"""


def remove_locks(monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", fail)
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.05)


@pytest.mark.parametrize(
    "holder", ["flock", os.uname().nodename, "another-node"], ids=["flock", "here", "away"]
)
def test_a_live_job_keeps_its_lock_and_a_killed_one_loses_it(tmp_path, monkeypatch, holder):
    if holder != "flock":
        remove_locks(monkeypatch, errno.ENOSYS)
    (tmp_path / ".lock").write_text("mine")
    read_end, write_end = os.pipe()
    with start(sys.executable, "-c", HOLDER, tmp_path, holder, stdin=read_end) as job:
        try:
            assert job.stdout.readline() == "held\n"
            with pytest.raises(UserError, match="Another job"), sole_writer(tmp_path / ".lock", tmp_path):
                pass
        finally:
            job.kill()
            os.close(read_end), os.close(write_end)
    # Only a job on another node has to be waited for.
    monkeypatch.setattr(lease, "EXPIRES_AFTER_S", 0.5 if holder == "another-node" else 1e6)
    with sole_writer(tmp_path / ".lock", tmp_path):
        assert (tmp_path / ".lock").read_text() == "mine"


@pytest.mark.parametrize("code", [None, errno.ENOSYS, errno.ENOLCK])
def test_jobs_that_take_turns_never_overlap(tmp_path, monkeypatch, code):
    if code:
        remove_locks(monkeypatch, code)
    (counter := tmp_path / "counter").write_text("0")

    def add_one(_):
        with taking_turns(tmp_path / ".lock"):
            value = int(counter.read_text())
            time.sleep(0.01)
            counter.write_text(str(value + 1))

    list(ThreadPoolExecutor(6).map(add_one, range(18)))
    assert counter.read_text() == "18"


def test_a_write_leaves_files_named_like_its_temporary_one_alone(tmp_path):
    (tmp_path / ".a.partial").write_text("mine")
    for name in ("a", "b" * 255):
        write_text(tmp_path / name, "ours")
    assert contents(tmp_path) == {".a.partial": b"mine", "a": b"ours", "b" * 255: b"ours"}


def test_the_advice_for_a_failed_write_fits_its_cause(tmp_path):
    (tmp_path / "file").touch()
    for name, advice in (("file/a", "is a file"), ("", "is a folder"), ("b" * 300, "shorter")):
        with pytest.raises(UserError, match=advice) as error:
            write_text(tmp_path / name, "text")
        assert "space" not in str(error.value)
    with pytest.raises(UserError, match="Free some space"), writing(tmp_path):
        raise OSError("I/O error: No space left on device (os error 28)")
    with pytest.raises(UserError, match=r"encoder error\. Earlier files are untouched\.$"), writing(tmp_path):
        raise OSError("encoder error")


@given(st.lists(st.sampled_from(["", "\n", "\r\n", "\0\0\0", '{"step": 9\0\0', "\0\0 12\n", '{"st\n'])))
def test_a_log_keeps_its_whole_records_whatever_lies_between(tmp_path_factory, debris):
    records = [{"step": step} for step in range(len(debris))]
    text = "".join(f"{junk}{json.dumps(record)}\n" for junk, record in zip(debris, records, strict=True))
    (log := tmp_path_factory.getbasetemp() / "log.jsonl").write_text(text + '{"step": 1')
    assert read_json_lines(log) == records


def test_windows_is_sent_to_wsl(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "win32")
    assert "WSL" in refusal("templates", tmp_path) and not contents(tmp_path)
