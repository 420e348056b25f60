import pkgutil
import shlex
import subprocess
import typing

import pytest

from splitserve.cli import BENCHMARKS, build_parser
from splitserve.cli.flags import read_settings
from splitserve.cli.redaction import without_secrets
from splitserve.common.base.errors import StartupError
from splitserve.common.base.resources import share_cores
from splitserve.supervisor.plan import plan_router, plan_workers
from splitserve.supervisor.settings import StackSettings
from tests.support.processes import COMMAND
from tests.support.programs import REPOSITORY


def settings_from(command_line, **environ):
    args = build_parser().parse_args(command_line.split())
    return read_settings(args.command.schema, args, environ)


def test_a_flag_wins_over_its_variable_which_wins_over_the_default():
    environ = {"SPLITSERVE_MODEL": "m", "SPLITSERVE_DECODE": "3", "SPLITSERVE_PREFILL": "4"}
    settings = settings_from("up --prefill 2", **environ, SPLITSERVE_DTYPE="")
    assert (settings.model, settings.prefill, settings.decode, settings.dtype) == (
        "m",
        2,
        3,
        "auto",
    )


def test_variables_that_kubernetes_injects_are_not_settings():
    injected = {"SPLITSERVE_PORT": "tcp://10.0.0.1:80", "SPLITSERVE_SERVICE_HOST": "10.0.0.1"}
    assert settings_from("decode m", **injected) == settings_from("decode m")


@pytest.mark.parametrize(
    ("command_line", "environ", "message"),
    [
        ("up", {}, "MODEL is required"),
        ("up m --decode 0", {}, "--decode cannot be '0'"),
        ("up m --kv-cache-gb nan", {}, "--kv-cache-gb cannot be 'nan'"),
        ("up m --dtype int4", {}, "--dtype.*bfloat16"),
        ("up m", {"SPLITSERVE_HTTP_PORT": "70000"}, "SPLITSERVE_HTTP_PORT cannot be"),
        ("up m --prefill 0 --disagg always", {}, "--disagg always needs a prefill worker"),
        ("up m --decode-tp 0", {}, "--decode-tp cannot be '0'"),
        ("decode m --kv-dtype int4", {}, "--kv-dtype.*fp8_e5m2"),
        ("decode m --tp 2 --nnodes 2", {}, "--nnodes needs --leader"),
        ("decode m --nnodes 2 --leader a:1", {}, "--nnodes 2 needs 2 ranks"),
        ("decode m --tp 2 --node-rank 1", {}, "--node-rank 1 needs --nnodes 2"),
        ("decode m --tp 2 --nnodes 2 --leader 0.0.0.0:1", {}, "--leader must be an address"),
        ("up m --tls-key k", {}, "--tls-key needs --tls-cert"),
        ("decode m --service-tls-ca c", {}, "needs --service-tls-cert and --service-tls-key"),
        ("up m", {"SPLITSERVE_API_KEY": "\n"}, "SPLITSERVE_API_KEY cannot be used"),
        ("router m", {}, "--decode-workers is required"),
        ("router m --decode-workers nowhere", {}, "--decode-workers cannot be"),
    ],
)
def test_a_bad_setting_is_named(command_line, environ, message):
    with pytest.raises(StartupError, match=message):
        settings_from(command_line, **environ)


@pytest.mark.parametrize(
    ("cores", "ranks", "shares"),
    [
        (8, [1, 1], [4, 4]),
        (8, [1, 1, 1], [3, 3, 2]),
        (2, [1, 1, 1], [1, 1, 1]),
        (9, [2, 1], [6, 3]),
    ],
)
def test_cores_are_shared_out(cores, ranks, shares):
    assert share_cores(cores, ranks) == shares


def test_a_public_stack_keeps_its_workers_on_loopback_and_shares_out_memory():
    stack = StackSettings(model="org/m", revision="v2", host="0.0.0.0", decode_block_size=64)
    (_, prefill), (_, decode) = plan_workers(stack, "folder", cores=5)
    assert (prefill.host, prefill.threads, prefill.block_size) == ("127.0.0.1", 3, 16)
    assert (decode.host, decode.threads, decode.block_size) == ("127.0.0.1", 2, 64)
    assert decode.cpu_memory_utilization == stack.cpu_memory_utilization / 2
    router = plan_router(stack, "folder", ["p:1", "d:2"])
    assert (router.host, router.model, router.served_model_name) == ("0.0.0.0", "folder", "org/m")
    assert (router.prefill_workers, router.decode_workers) == (("p:1",), ("d:2",))


def test_a_side_takes_its_own_layout_flags_over_the_shared_ones():
    stack = settings_from("up m --tp 2 --decode-tp 3 --prefill-kv-dtype int8 --verify-transfers")
    (_, prefill), (_, decode) = plan_workers(stack, "folder", cores=10)
    assert (prefill.tp, prefill.kv_dtype, prefill.threads) == (2, "int8", 4)
    assert (decode.tp, decode.kv_dtype, decode.threads) == (3, "auto", 6)
    assert prefill.verify_transfers
    assert not settings_from("up m", SPLITSERVE_VERIFY_TRANSFERS="false").verify_transfers


@pytest.mark.parametrize("name", ["api_key", "admin_key", "service_token"])
def test_a_secret_loses_its_newline_and_is_never_shown(name):
    variable = f"SPLITSERVE_{name.upper()}"
    settings = settings_from("up m", **{variable: "sesame\r\n"})
    assert getattr(settings, name) == "sesame"
    assert "sesame" not in repr(settings)
    with pytest.raises(StartupError, match=variable) as refusal:
        settings_from("up m", **{variable: "open sesame"})
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize(
    ("command_line", "shown"),
    [
        ("decode m --api-key sesame", "--api-key ***"),
        ("up m --apikey=sesame", "--apikey=***"),
        ("--api-key sesame up", "invalid choice: '***'"),
        ("up m --api-key open sesame", "arguments: ***"),
        ("up m --api-key=open sesame sesame2", "arguments: *** ***"),
        ("up m --api-kye sesame --tpp 2", "--api-kye *** --tpp ***"),
        ("up m --apikey --sesame", "--apikey ***"),
        ("up m '--api-key sesame'", "--api-key ***"),
        ("up m --api-keysesame0123456789abcdef0123", "arguments: ***"),
        (r"up m '--ep=sesame\1'", "argument '***'"),
        ("up m other http://me:sesame@host", "other http://me:***@host"),
    ],
)
def test_a_misplaced_secret_is_not_quoted(command_line, shown, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["splitserve", *shlex.split(command_line)])
    with pytest.raises(SystemExit):
        build_parser().parse_args()
    message = capsys.readouterr().err
    assert shown in message
    assert "sesame" not in message


@pytest.mark.parametrize(
    ("command_line", "environ", "message", "shown"),
    [
        ("up --api-key open sesame", {}, "sesame is no model", "*** is no model"),
        ("up '--api-key sesame'", {}, "no '--api-key sesame'", "no '--api-key ***'"),
        ("chat --url me:sesame@host", {}, "bad port: 'sesame@host'", "bad port: '***@host'"),
        ("chat --url=http://sesame@h?api_key=x1", {}, "sesame@h?api_key=x1", "***@h?api_key=***"),
        ("up m", {"HTTPS_PROXY": "http://a:sesame@p"}, "http://a:sesame@p", "http://a:***@p"),
        ("up m", {"HF_TOKEN": "sesame\n"}, "b'Bearer sesame\\n'", "b'Bearer ***\\n'"),
        ("up m --tls-key absent.pem", {"USE_TOKEN": "true"}, *["absent.pem is true"] * 2),
        (f"up --api-key k {REPOSITORY}", {}, *[f"{REPOSITORY} has no config.json"] * 2),
    ],
)
def test_a_later_error_loses_its_secrets_and_nothing_else(command_line, environ, message, shown):
    assert without_secrets(message, shlex.split(command_line), environ) == shown


def test_the_command_prints_its_errors_without_secrets():
    command = [*COMMAND, "up", "m", "--otlp-endpoint", "http://me:sesame@127.0.0.1:1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "error: --otlp-endpoint cannot be 'http://me:***@127.0.0.1:1'" in result.stderr


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_names_a_function_that_takes_its_settings(name):
    [path] = BENCHMARKS[name].run.args
    settings, _result = typing.get_type_hints(pkgutil.resolve_name(f"splitserve.{path}")).values()
    assert settings is BENCHMARKS[name].schema
