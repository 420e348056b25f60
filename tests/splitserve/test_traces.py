from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.common.base.errors import StartupError
from splitserve.load.settings import LoadSettings
from splitserve.load.traces import Arrival, read_trace
from splitserve.load.workload import plan_load, prompt_of

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2024-05-10 23:59:59.5000000,600,7\n"
    "2024-05-11 00:00:01.7500000,30,1\n"
)
MOONCAKE = (
    '{"timestamp": 1000, "input_length": 600, "output_length": 7}\n'
    '{"timestamp": 3250, "input_length": 30, "output_length": 1}\n'
)
ARRIVALS = [Arrival(0, 600, 7), Arrival(2.25, 30, 1)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(data):
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return path

    path = tmp_path_factory.mktemp("trace") / "trace"
    return save


@pytest.mark.parametrize("text", [AZURE, MOONCAKE], ids=["azure", "mooncake"])
@pytest.mark.parametrize(
    "save",
    [
        str,
        lambda text: text.strip().encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n \n\n"),
        lambda text: text.replace("600", "600.0"),
    ],
    ids=["plain", "BOM", "UTF-16", "CRLF", "blank lines", "whole float"],
)
def test_a_trace_reads_the_same_however_it_was_saved(saved, text, save):
    assert read_trace(saved(save(text))) == ARRIVALS


@pytest.mark.parametrize(
    "text",
    [
        AZURE.replace(",", ";"),
        AZURE.replace(",", ";").replace(".", ","),
        AZURE.replace(",", "\t"),
        AZURE.replace(",", " , ").lower(),
        AZURE.replace("ContextTokens", '"context_tokens"').replace("\n", ",\n") + ",,\n",
        "GeneratedTokens,note,TIMESTAMP,ContextTokens\n1,b,2024-05-11T02:00:01.75+02:00,30\n"
        '7,"a,c",2024-05-10T23:59:59.5Z,600',
    ],
)
def test_a_csv_reads_the_same_however_it_is_laid_out(saved, text):
    assert read_trace(saved(text)) == ARRIVALS


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (AZURE + "\n11/05/2024 00:01,5,5", "line 5 .* TIMESTAMP '11/05/2024"),
        (AZURE + "2024-05-11 00:01,1.000,5", "line 4 .* ContextTokens '1.000'"),
        (AZURE + "2024-05-11 00:01,1,000,5", "line 4 .* more cells"),
        (AZURE + "2024-05-11 00:01,5,0", "line 4 .* GeneratedTokens 0"),
        (AZURE + "2024-05-11 00:01,5", "line 4 .* GeneratedTokens ''"),
        (AZURE.replace("ContextTokens", "In"), "line 1 .* header"),
        (AZURE.partition("\n")[0], "no requests"),
        (MOONCAKE + '{"timestamp": NaN}', "line 3 .* timestamp"),
        (MOONCAKE + '{"timestamp": 1, "input_length": true}', "line 3 .* input_length"),
        (MOONCAKE.replace("}", ', "hash_ids": "a"}'), "line 1 .* hash_ids"),
    ],
)
def test_a_bad_row_is_named_by_its_line(saved, text, problem):
    with pytest.raises(StartupError, match=problem):
        read_trace(saved(text))


@given(st.sampled_from(["", AZURE, MOONCAKE]), st.text('0123456789,;.-: "{}[]\n\0e'))
def test_any_text_is_read_or_refused(saved, start, rest):
    try:
        arrivals = read_trace(saved(start + rest))
    except StartupError as error:
        arrivals = str(error).startswith("--trace: ") and ARRIVALS
    assert arrivals[0].time == 0


def test_a_load_has_the_traces_times_or_those_of_a_poisson_process(saved):
    trace = saved(AZURE)
    assert [a.time for a in plan_load(LoadSettings(trace=trace, speedup=3))] == [0, 0.75]
    times = [a.time for a in plan_load(LoadSettings(rate=50, requests=4000))]
    gaps = sorted(after - before for before, after in pairwise(times))
    assert (times[-1], gaps[2000]) == pytest.approx((80, 0.693 / 50), rel=0.06)


def test_prompts_share_exactly_the_prefixes_that_their_hash_ids_do():
    rows = [Arrival(0, 1100, 1, (4, 5)), Arrival(0, 1100, 1, (4, 5)), Arrival(0, 600, 1, (4, -6))]
    first, second, third = (prompt_of(row, n, 0, 10**6) for n, row in enumerate(rows))
    assert list(map(len, (first, second, third))) == [1100, 1100, 600]
    assert (first[:1024], first[:512]) == (second[:1024], third[:512])
    assert (first[1024], first[512]) != (second[1024], third[512])
    assert prompt_of(rows[0], 0, 1, 10**6)[0] != first[0]
