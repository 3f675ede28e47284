"""Downloads from a real HTTP server that is slow, flaky, behind a proxy or locked."""

import base64
import shutil
import sys
import time
import traceback
from urllib.parse import quote

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hla_vit.data import cache, remote
from hla_vit.data.cache import open_pack
from hla_vit.errors import UserError
from hla_vit.text import without_secrets
from tests.file_server import serving
from tests.helpers import cli, finish, flip_byte, free_port, refusal, start, train, weight_gap


@pytest.fixture
def server(data, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_WAITS_S", (0, 0))
    with serving(data) as running:
        yield running


def with_secrets(url):
    return url.replace("//", "//me:hunter2@") + "?sig=hunter2"


def files_with_a_secret(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if "ter2" in str(path.relative_to(folder)) or b"ter2" in path.read_bytes()]


def test_training_from_a_url_equals_training_from_the_folder(server, finished_run, tmp_path):
    train(with_secrets(server.url), tmp_path / "run")
    assert weight_gap(tmp_path / "run", finished_run) == 0 and not files_with_a_secret(tmp_path)


def test_packing_from_a_signed_url_keeps_no_secret(faces, tmp_path):
    shutil.make_archive(tmp_path / "faces", "zip", faces)
    with serving(tmp_path) as server:
        server.query, server.faults = "?sig=hunter2", [503]
        said = refusal("pack", with_secrets(f"{server.url}/other.zip"), tmp_path / "pack")
        said += cli("pack", with_secrets(f"{server.url}/faces.zip"), tmp_path / "pack")
    assert "404" in said and "ter2" not in said and not files_with_a_secret(tmp_path)
    assert open_pack(str(tmp_path / "pack")).count("train") == 84


def test_several_jobs_at_once_fetch_each_shard_once(server):
    for process in [start(sys.executable, "-m", "hla_vit", "verify", server.url) for _ in range(3)]:
        assert "intact" in finish(process)
    assert server.downloads["train-00000.tar"] == server.downloads["index.parquet"] == 1


@pytest.mark.parametrize("spoil", [lambda content: content[:5000], lambda content: content[::-1]])
def test_a_spoiled_download_is_named_and_the_next_try_goes_on(server, spoil):
    server.spoil["val-00000.tar"] = spoil
    with pytest.raises(UserError, match=r"val-00000\.tar"):
        open_pack(server.url)
    open_pack(server.url).verify()
    assert (server.downloads["train-00000.tar"], server.downloads["val-00000.tar"]) == (1, 2)


def test_a_damaged_copy_is_fetched_again(server):
    flip_byte(open_pack(server.url).folder / "train-00000.tar", 2000)
    open_pack(server.url).verify()


def test_a_wrong_address_is_explained_without_its_password(server):
    with pytest.raises(UserError, match=r"manifest\.json") as error:
        open_pack(server.url.replace("//", "//me:secret@") + "/nothing")
    assert "secret" not in str(error.value)


def test_a_pack_on_a_network_file_system_is_copied_to_the_node(data, tmp_path, monkeypatch):
    assert open_pack(str(data)).folder == data
    every_type = tuple({mount.fstype for mount in psutil.disk_partitions(all=True)})
    monkeypatch.setattr(cache, "NETWORK_FILE_SYSTEMS", every_type)
    copy = open_pack(str(data))
    copy.verify()
    assert copy.folder.is_relative_to(tmp_path / "cache")


def downloaded(url, folder):
    return remote.download(url, folder).read_bytes()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_outlasts_busy_answers_and_broken_connections(server, data, tmp_path, ranges):
    size = (data / "train-00000.tar").stat().st_size
    server.ranges, server.faults = ranges, [503, size // 3, 502, size // 2, 429]
    assert downloaded(f"{server.url}/train-00000.tar", tmp_path) == (data / "train-00000.tar").read_bytes()
    assert not server.faults and (server.sent < 1.5 * size) == ranges


def test_a_server_that_stays_busy_is_named_with_its_answer(server, tmp_path):
    server.faults = [503] * 3
    assert "503 Service Unavailable" in refusal("verify", server.url)
    assert "intact" in cli("verify", server.url)


def test_only_silence_has_a_time_limit(server, data, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "SILENCE_TIMEOUT_S", 1)
    server.pause_s, began = 0.15, time.monotonic()
    assert downloaded(f"{server.url}/manifest.json", tmp_path) == (data / "manifest.json").read_bytes()
    assert time.monotonic() - began > 1 and server.downloads["manifest.json"] == 1


def test_the_proxy_in_the_environment_is_used(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    open_pack(f"http://127.0.0.1:{free_port()}").verify()  # Only the proxy can answer for this port.


def test_a_cached_pack_opens_while_its_server_is_down(server, capsys):
    first = open_pack(f"{server.url}?version=1")
    server.shutdown()
    server.server_close()
    assert open_pack(f"{server.url}?version=1").folder == first.folder
    assert "does not answer" in capsys.readouterr().err
    with pytest.raises(UserError, match="Connection refused"):
        open_pack(f"{server.url}?version=2")


@pytest.mark.parametrize(
    ("credentials", "query"),
    [("me:hunter2", ""), ("hunter2", ""), ("me:hun@ter2", ""), ("me:hun/ter2", ""), ("", "?sig=hun%2Fter2")],
)
def test_secrets_reach_the_server_and_nothing_else(server, tmp_path, capsys, monkeypatch, credentials, query):
    server.query = query
    if credentials:
        pair = credentials if ":" in credentials else f"{credentials}:"
        server.authorization = f"Basic {base64.b64encode(pair.encode()).decode()}"
    url = server.url.replace("//", f"//{credentials}@" if credentials else "//") + query
    open_pack(url).verify()
    assert remote.download(remote.file_in(url, "index.parquet"), tmp_path).name == "index.parquet"
    assert "HLA_VIT_DATA_URL" in refusal("verify", server.url)
    monkeypatch.setenv("HLA_VIT_DATA_URL", url)
    assert "intact" in cli("verify", server.url)
    shutil.rmtree(tmp_path / "download")
    assert not files_with_a_secret(tmp_path)
    server.shutdown()
    server.server_close()
    with pytest.raises(UserError) as error:
        remote.download(url, tmp_path)
    assert "ter2" not in "".join([*traceback.format_exception(error.value), *capsys.readouterr()])


def test_a_url_with_two_readings_is_refused_and_its_escaped_form_works(server):
    message = refusal("verify", server.url.replace("//", "//me:hun@127.0.0.1/ter2@"))
    assert "%40" in message and "ter2" not in message
    server.authorization = f"Basic {base64.b64encode(b'me:hun@127.0.0.1/ter2').decode()}"
    password = quote("hun@127.0.0.1/ter2", safe="")
    assert "intact" in cli("verify", server.url.replace("//", f"//me:{password}@"))


@given(
    st.sampled_from(["https://", "s3://", "zip://faces::https://"]),
    st.text("Z9@/:?#%+'. ", max_size=8).filter(lambda text: " " not in text or not set(text) & set("@/9")),
    st.sampled_from(["", "?sig=Z", "?to=Z@Z&sig=Z", "?next=https://Z/&sig=Z", "#Z"]),
    st.sampled_from(["{}", "Cannot read {}: not found.", "url='{}' failed"]),
)
def test_no_part_of_a_password_or_query_survives(scheme, password, query, sentence):
    url = f"{scheme}me:Z{' '.join(password.replace('://', '').split())}Z@host.org:80/pack{query}"
    assert without_secrets(sentence.format(url)) == sentence.format(f"{scheme}host.org:80/pack")


def test_only_secrets_are_removed():
    for text in ("hf://datasets/me/faces@v2/pack", "https://host.org:80/@me/a@2x.zip", "file:///a#b/c@d"):
        assert without_secrets(text) == text
    assert without_secrets("https://TO/KEN@host.org/a") == "https://host.org/a"
    assert without_secrets("https:/me:key@host.org/a is missing") == "https:/host.org/a is missing"
