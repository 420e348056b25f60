import pytest
from pydantic import ValidationError

from splitserve.common.base.errors import StartupError
from splitserve.router.core.catalog import read_catalog
from splitserve.router.core.settings import RouterSettings

ENTRY = '[[models]]\nmodel = "b"\ndecode_workers = ["dns:///b.svc:1"]\n'


def catalog(tmp_path, text):
    path = tmp_path / "models.toml"
    path.write_bytes(text.encode())
    flags = {"decode_workers": "a:1", "router_policy": "random", "revision": "v2"}
    return read_catalog(RouterSettings(model="a", more_models=path, **flags))


@pytest.mark.parametrize(
    "text", [ENTRY, "\ufeff" + ENTRY.replace("\n", "\r\n"), ENTRY.replace("_", "-")]
)
def test_a_further_model_inherits_the_policy_and_not_the_revision(tmp_path, text):
    first, second = catalog(tmp_path, text)
    assert (first.name, second.name, second.decode_workers) == ("a", "b", ("dns:///b.svc:1",))
    assert (second.router_policy, second.revision) == ("random", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[models]\n", "cannot read .* line 1"),
        ("[models]\nmodel = 'b'", r"nothing but \[\[models\]\]"),
        (ENTRY.replace("models", "model"), r"nothing but \[\[models\]\]"),
        (ENTRY.replace("workers", "worker"), "model 1 of .*, decode_worker:"),
        (ENTRY + "[[models]]\nmodel = 'c'", "model 2 of .*, decode_workers: Field required"),
        (ENTRY + "served_model_name = 'a'", "the second named 'a'"),
        (ENTRY + "disagg = 'always'", "needs a prefill worker"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, text, message):
    with pytest.raises(StartupError, match=f"--more-models: .*{message}"):
        catalog(tmp_path, text)


@pytest.mark.parametrize(
    "entry",
    ["dns://name:1", "dns:///:1", "dns:///a..b:1", "dns:///a", "http://a:1", "a:0", "a:70000"],
)
def test_a_bad_worker_address_is_refused(entry):
    with pytest.raises(ValidationError, match="decode_workers"):
        RouterSettings(model="a", decode_workers=entry)
