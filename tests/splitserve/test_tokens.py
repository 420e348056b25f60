from splitserve.supervisor.settings import StackSettings
from splitserve.supervisor.tokens import make_token, saved_for, saved_token


def test_up_makes_a_new_token_only_when_it_is_given_no_credentials():
    tls = {f"service_tls_{part}": "file" for part in ("cert", "key", "ca")}
    assert make_token(StackSettings(model="m")) != make_token(StackSettings(model="m"))
    assert make_token(StackSettings(model="m", service_token="sesame")) is None
    assert make_token(StackSettings(model="m", **tls)) is None


def test_a_token_is_found_for_its_own_workers_and_only_while_they_run():
    with saved_for(["127.0.0.1:7"], "sesame"):
        asked = ["127.0.0.1:7", "localhost:7", "127.0.0.1:8", "elsewhere:7"]
        assert list(map(saved_token, asked)) == ["sesame", "sesame", None, None]
    assert saved_token("127.0.0.1:7") is None


def test_a_cache_folder_that_cannot_be_written_stops_no_stack(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with saved_for(["127.0.0.1:7"], "sesame"):
        assert saved_token("127.0.0.1:7") is None
