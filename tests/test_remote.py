import sys
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from hla_vit.data import cache
from hla_vit.data.cache import open_pack
from hla_vit.errors import UserError
from tests.helpers import finish, flip_byte, start, train, weight_gap


class Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, target):
        name = self.path.lstrip("/")
        self.server.downloads[name] += 1
        target.write(self.server.spoil.pop(name, bytes)(source.read()))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(data):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=data)) as running:
        running.downloads, running.spoil = Counter(), {}
        running.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


def test_training_from_a_url_equals_training_from_the_folder(server, finished_run, tmp_path):
    train(server.url, tmp_path / "run")
    assert weight_gap(tmp_path / "run", finished_run) == 0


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
